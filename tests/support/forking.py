"""Starts Python processes by forking one that has imported the large libraries and done nothing else.

The tests start many processes, and importing TensorFlow would be most of the life of each.
"""

import ctypes
import functools
import gc
import json
import os
import runpy
import socket
import subprocess
import sys

from benchmarks.confined import confinement
from tests.support.paths import ROOT

_PR_SET_CHILD_SUBREAPER = 36


class _ForkedPython(subprocess.Popen):
    """A real child of this process, so that signals, pipes and exit statuses are the usual ones."""

    def _execute_child(self, arguments, _executable, _preexec, _close_fds, _pass_fds, cwd, env, *rest):
        stdin, _, _, stdout, _, stderr = pipes = rest[3:9]
        request = {"arguments": list(map(str, arguments[1:])), "cwd": str(cwd or os.getcwd()), "env": env}
        streams = [given if given != -1 else own for own, given in enumerate([stdin, stdout, stderr])]
        socket.send_fds(_template(), [json.dumps(request).encode()], streams)
        self.pid, self._child_created = int(_template().recv(32)), True
        self._close_pipe_fds(*pipes)


Python = _ForkedPython if sys.platform == "linux" else subprocess.Popen
_Popen = subprocess.Popen


@functools.cache
def _template():
    """It and its children have a network of their own, and it ends with this process."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [*confinement(), sys.executable, "-c", "from tests.support.forking import serve; serve()"]
        _template.process = _Popen(command, cwd=ROOT, stdin=theirs, stdout=subprocess.DEVNULL)
    return ours


def serve():
    gc.disable()
    import hypothesis  # noqa: F401
    import keras  # noqa: F401
    import numba
    import pytest  # noqa: F401

    numba.njit(lambda: 0)()  # Its first use costs as much as its import.

    spare_the_collector()
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            message, streams, _, _ = socket.recv_fds(requests, 2**20, 3)
            if not message:
                os._exit(0)
            # The middle process ends at once, which hands its child to the test process.
            pid_out, pid_in = os.pipe()
            if middle := os.fork():
                os.waitpid(middle, 0)
                requests.send(os.read(pid_out, 32))
            elif child := os.fork():
                os.write(pid_in, b"%d" % child)
                os._exit(0)
            else:
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
            for descriptor in (*streams, pid_out, pid_in):
                os.close(descriptor)
            if not middle:
                break
    _become(**json.loads(message))


def spare_the_collector():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow's modules again."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def _become(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    match arguments[arguments[0] == "-P" :]:
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, vars(sys.modules["__main__"]))
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            sys.orig_argv = [sys.executable, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case sys_argv:
            sys.argv = sys_argv
            runpy.run_path(sys.argv[0], run_name="__main__")
