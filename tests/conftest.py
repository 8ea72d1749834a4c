import importlib
import json
import os
import pathlib
import warnings

import hypothesis
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from keras_dsops.tools.main import main
from tests.support.forking import spare_the_collector
from tests.support.quick import IS_ALL, IS_QUICK, examples
from tests.support.records import example, write
from tests.support.relay import IS_RELAYED, RelayedFile
from tests.support.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

hypothesis.settings.register_profile(
    "seeded",
    max_examples=examples(100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


_REPLICAS = {f"{count} replicas": {"REPLICAS": count} for count in "24"}
_JOB_BACKENDS = ("jax", "torch") if IS_ALL else ("jax",)
_FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
# The files whose tests need a process of their own, and the environments in which they run there.
OWN_PROCESS = {
    "distribution/test_mirrored.py": _REPLICAS,
    "distribution/test_placement.py": {"": {}},
    "distribution/test_processes.py": {name: {"TEST_BACKEND": name} for name in _JOB_BACKENDS},
    "gpu/test_iterator.py": {"on logical CPUs": {"TEST_DEVICE": "CPU"}},
    "gpu/test_training.py": {"on logical CPUs": {"TEST_DEVICE": "CPU"}},
    "keras_support/test_backends.py": {name: {"TEST_BACKEND": name, **_FOUR_DEVICES} for name in ("jax", "torch")},
    "ops/test_multi_device.py": _REPLICAS,
    "sources/test_service.py": {"": {}},
    "storage/test_bucket_traffic.py": {"": {}},
    "storage/test_buckets.py": {"": {}},
    "storage/test_web.py": {"": {}},
    "writing/test_races.py": {"": {}},
}
ALSO_ON_A_SERVICE = {"sources/test_invariants.py", "sources/test_any_plan.py", "sources/test_pictures.py"}


def _name(path):
    return f"{path.parent.name}/{path.name}"


def _only_gpu_checks_run(config):
    checks = pathlib.Path(__file__).resolve().parent / "gpu"
    paths = (config.invocation_params.dir / argument.split("::")[0] for argument in config.args)
    return all(path.resolve().is_relative_to(checks) for path in paths)


def pytest_configure(config):
    """The other tests, and the processes they start, expect a CPU's devices and rounding."""
    if not _only_gpu_checks_run(config):
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")


def pytest_ignore_collect(collection_path):
    is_relayed = _name(collection_path) in OWN_PROCESS
    return True if is_relayed and IS_QUICK else None


def pytest_pycollect_makemodule(module_path, parent):
    if _name(module_path) in OWN_PROCESS and not (os.environ.get(IS_RELAYED) or _only_gpu_checks_run(parent.config)):
        return RelayedFile.from_parent(parent, path=module_path, variants=OWN_PROCESS[_name(module_path)])
    return None


def pytest_collect_file(file_path, parent):
    if _name(file_path) in ALSO_ON_A_SERVICE and not (os.environ.get(IS_RELAYED) or IS_QUICK):
        return RelayedFile.from_parent(parent, path=file_path, variants={"": {"TEST_SERVICE": "1"}})
    return None


def pytest_collection_modifyitems(config, items):
    if IS_QUICK:
        last_cases = set({item.nodeid.partition("[")[0]: item for item in items}.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in last_cases])
        items[:] = [item for item in items if item in last_cases]


def pytest_collection_finish():
    if not os.environ.get(IS_RELAYED):  # So that no test sees the notice that they are being compiled.
        for name in ("scanner", "parser", "writer", "packer", "resizer"):
            importlib.import_module(f"keras_dsops.records.kernels.{name}")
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


@pytest.fixture
def table(tmp_path):
    rows = [
        {
            "id": n,
            "size": n / 2 if n % 5 else None,
            "city": [b"Oslo", b"Bern", None][n % 3],
            "day": n % 7,
            "y": float(n % 2),
        }
        for n in range(60)
    ]
    return write(tmp_path / "table", rows), [example({k: v for k, v in row.items() if k != "y"}) for row in rows]


@pytest.fixture(autouse=True)
def no_global_seed():
    """One that an earlier test set would make TensorFlow warn in this one."""
    yield
    if context.global_seed() is not None:
        tf.random.set_seed(None)
