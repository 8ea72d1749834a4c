import importlib
import json
import os
import pkgutil
import sys
import warnings

import hypothesis
import pytest

from keras_dsops.records import kernels
from tests.support.processes import spare_the_collector
from tests.support.records import example, write
from tests.support.setups import (  # noqa: F401
    SETUP,
    core_needs_no_tensorflow,
    pytest_cmdline_main,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_ignore_collect,
)
from tests.support.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

hypothesis.settings.register_profile(
    "seeded",
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    for module in pkgutil.iter_modules(kernels.__path__):  # So that no test sees the notice that they are compiled.
        importlib.import_module(f"{kernels.__name__}.{module.name}")
    spare_the_collector()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KERAS_DSOPS_CACHE", str(path))
    return path


@pytest.fixture(scope="session", autouse=True)
def jax_compiles_each_program_once(tmp_path_factory):
    """Many tests, and the processes that they start, compile the same small models."""
    if SETUP == "jax":
        import jax

        directory = str(tmp_path_factory.mktemp("jax"))
        settings = {"jax_compilation_cache_dir": directory, "jax_persistent_cache_min_compile_time_secs": 0}
        for name, value in settings.items():
            jax.config.update(name, value)
            os.environ[name.upper()] = str(value)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `keras-dsops` in this process."""
    from keras_dsops.tools.main import main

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
    if (context := sys.modules.get("tensorflow.python.eager.context")) and context.global_seed() is not None:
        sys.modules["tensorflow"].random.set_seed(None)
