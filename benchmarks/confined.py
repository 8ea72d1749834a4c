"""Runs Python in a network namespace that has only loopback, where the system allows one.

TensorFlow's servers listen on every interface, so tests and benchmarks start them in here.
"""

import functools
import shutil
import subprocess
import sys

import psutil

# Brings `lo` up (SIOCSIFFLAGS) without needing iproute2, then becomes the given command.
_ENTER = (
    "import fcntl, os, socket, struct, sys; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41)); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


def is_confined():
    return [name for name, status in psutil.net_if_stats().items() if status.isup] == ["lo"]


@functools.cache
def confinement():
    """What to put before a command. A process that is confined already shares its namespace."""
    if is_confined():
        return ()
    for flags in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        prefix = ("unshare", *flags, sys.executable, "-c", _ENTER)
        if subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True).returncode == 0:
            return prefix
    return ()
