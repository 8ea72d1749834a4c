"""Strategies and backends, each in real processes of its own."""

import importlib.util
import os

import pytest
import tensorflow as tf

from keras_dsops import build_index
from tests.support import finish, last_json, run_pytest, run_python, start_workers, write_shards

BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"{name} is not installed"))
    for name in ("jax", "torch")
]


@pytest.mark.parametrize("replicas", ["2", "4"])
def test_mirrored(replicas):
    assert " passed" in run_pytest("mirrored", REPLICAS=replicas)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the kernel registry of a CUDA build")
def test_what_is_put_on_a_device_can_run_on_a_gpu():
    assert " passed" in run_pytest("placement")


@pytest.mark.parametrize(("device", "result", "absent"), [("CPU", "passed", "skipped"), ("GPU", "skipped", "passed")])
def test_the_gpu_checks_pass_on_logical_cpus_and_skip_without_a_gpu(device, result, absent):
    arguments = ("-m", "pytest", "-q", "--tb=native", "-p", "no:cacheprovider", "tests/gpu")
    summary = run_python(*arguments, env={"TEST_DEVICE": device}).splitlines()[-1]
    assert result in summary and absent not in summary


def test_the_other_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and not tf.config.list_logical_devices("GPU")


@pytest.mark.parametrize("backend", BACKENDS)
def test_backend(backend):
    assert " passed" in run_pytest(
        "backends", fresh=True, TEST_BACKEND=backend, XLA_FLAGS="--xla_force_host_platform_device_count=4"
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes in /proc")
def test_two_workers(tmp_path):
    write_shards(tmp_path / "one", [101])
    write_shards(tmp_path / "uneven", [90, 8, 3])
    write_shards(tmp_path / "compressed", [90, 8, 3], ["GZIP", "ZLIB"])
    large = write_shards(tmp_path / "large", [9000, 1001], make=lambda number: {"id": number, "pad": bytes(2000)})
    build_index(large)
    first, second = (last_json(finish(worker)) for worker in start_workers("-m", "tests.programs.worker", tmp_path))
    for name in ("one", "uneven", "compressed"):
        epochs = [mine + theirs for mine, theirs in zip(first[name], second[name], strict=True)]
        assert [sorted(epoch) for epoch in epochs] == [list(range(101))] * 2 and epochs[0] != epochs[1]
    size = sum(path.stat().st_size for path in large.iterdir())
    print("share of the bytes:", first["bytes"] / size, second["bytes"] / size)
    assert first["large"] + second["large"] == 10_001 and max(first["bytes"], second["bytes"]) <= 0.6 * size
