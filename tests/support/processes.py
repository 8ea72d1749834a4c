"""Starts real processes. They share the network namespace of the run."""

import concurrent.futures
import gc
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys

from tests.support.paths import ROOT

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.programs.preload"])


def spare_the_collector():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow's modules again."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


class Forked:
    """A stand-in for `subprocess.Popen` of Python, whose process starts with Keras already imported.

    That saves it seven seconds. It does not shut the interpreter down, so it runs no `atexit` function.
    """

    def __init__(self, command, env, stderr=None, **_):
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(3 if stderr == subprocess.PIPE else 2)]
        ours, theirs = zip(pipes[0][::-1], *pipes[1:], strict=True)
        self._process = _FORK_SERVER.Process(target=_run_as_python, args=(command[1:], dict(env), theirs), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self._streams = [open(os.dup(end.fileno()), "r" if end.readable else "w") for end in ours]  # noqa: SIM115
        self.stdin, self.stdout = self._streams[:2]
        for end in (*ours, *theirs):
            end.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("python", timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.stdin.close()
        pool = concurrent.futures.ThreadPoolExecutor()
        reads = [pool.submit(stream.read) for stream in self._streams[1:]]
        pool.shutdown(wait=False)
        self.wait(timeout)
        return [read.result(timeout) for read in reads]

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in self._streams:
            stream.close()
        self.wait()


def _run_as_python(arguments, env, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *arguments]
    match [argument for argument in arguments if argument != "-P"]:
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case script_and_arguments:
            sys.argv = script_and_arguments
            runpy.run_path(sys.argv[0], run_name="__main__")


def start_python(*arguments, env=None, fresh=True, stderr=subprocess.PIPE):
    """Only a `fresh` process has a hash seed of its own, and imports TensorFlow and Keras itself, under `env`."""
    return (subprocess.Popen if fresh else Forked)(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def fork_python(*arguments, env=None):
    return start_python(*arguments, env=env, fresh=False)


def free_port():
    with socket.create_server(("localhost", 0)) as server:
        return server.getsockname()[1]


def start_workers(*arguments):
    cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2))
    return [fork_python(*arguments, env={"TF_CONFIG": config}) for config in configs]


def start_job(count, *arguments):
    """Processes on this one's backend. On JAX, each has two devices."""
    job = {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0",
        "GLOO_SOCKET_IFNAME": "lo",
        "JOB": f"127.0.0.1:{free_port()} {count}",
    }
    return [fork_python(*arguments, env=job | {"NUMBER": str(number)}) for number in range(count)]


def join_job():
    """In a process of `start_job`'s: its number, and how many there are."""
    import keras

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
