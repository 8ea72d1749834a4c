import json
import os
import pathlib
import warnings

os.environ["NO_GCE_CHECK"] = "true"
os.environ["KERAS_BACKEND"] = os.environ.get("TEST_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import pytest

from keras_dsops.cli.main import main
from tests.forking import spare_the_collector

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def _only_gpu_checks_run(config):
    checks = pathlib.Path(__file__).resolve().parent / "gpu"
    paths = (config.invocation_params.dir / argument.split("::")[0] for argument in config.args)
    return all(path.resolve().is_relative_to(checks) for path in paths)


def pytest_configure(config):
    """The other tests, and the processes they start, expect a CPU's devices and rounding."""
    if not _only_gpu_checks_run(config):
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")


@pytest.fixture(scope="session")
def only_gpu_checks_run(pytestconfig):
    return _only_gpu_checks_run(pytestconfig)


def pytest_collection_finish():
    spare_the_collector()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KERAS_DSOPS_CACHE", str(path))
    return path


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `keras-dsops` in this process."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, status=0):
        with warnings.catch_warnings():
            assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run
