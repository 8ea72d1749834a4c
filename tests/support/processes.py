"""Starts real processes, in a network namespace of their own where the system allows one."""

import json
import os
import socket
import subprocess
import sys

import keras
import pytest

from benchmarks.confined import confinement
from tests.support.forking import Python
from tests.support.paths import ROOT
from tests.support.quick import IS_QUICK


def start_python(*arguments, env=None, fresh=False, stderr=subprocess.PIPE):
    """Only a `fresh` process has a hash seed of its own, and imports TensorFlow and Keras under `env`."""
    if IS_QUICK:
        pytest.skip("needs a second process")
    return (subprocess.Popen if fresh else Python)(
        [*(confinement() if fresh else ()), sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def free_port():
    with socket.create_server(("localhost", 0)) as server:
        return server.getsockname()[1]


def start_workers(*arguments):
    cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2))
    return [start_python(*arguments, env={"TF_CONFIG": config}) for config in configs]


def start_job(count, *arguments):
    """Processes on this one's backend. On JAX, each has two devices."""
    job = {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0",
        "GLOO_SOCKET_IFNAME": "lo",
        "JOB": f"127.0.0.1:{free_port()} {count}",
    }
    return [start_python(*arguments, env=job | {"NUMBER": str(number)}) for number in range(count)]


def join_job():
    """In a process of `start_job`'s: its number, and how many there are."""
    (address, count), number = os.environ["JOB"].split(), int(os.environ["NUMBER"])
    if int(count) > 1:
        keras.distribution.initialize(address, int(count), number)
    return number, int(count)


def finish(process, timeout=300, status=0):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"{output[-9000:]}\n{errors[-5000:]}"
    return output


def run_python(*arguments, **options):
    return finish(start_python(*arguments, **options))


def last_json(output):
    return json.loads(output.splitlines()[-1])
