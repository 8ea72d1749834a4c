"""The share of an epoch's CPU time that more cores would not shorten. It reads /proc, and py-spy needs ptrace."""

import contextlib
import itertools
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from unittest import mock

import psutil

import keras_dsops
from benchmarks.racing import epoch_of, ours, report
from benchmarks.workloads import WORKLOADS
from keras_dsops.sources import indexed

SECONDS = 4
SAMPLES_A_SECOND = 200


def _pool_seconds():
    """Of the threads on which TensorFlow runs parallel maps and the parse op."""
    pool = {int(task.name) for task in pathlib.Path("/proc/self/task").iterdir() if _name(task) == "tf_Compute"}
    return sum(thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in pool)


def _name(task):
    with contextlib.suppress(OSError):  # It has just ended.
        return (task / "comm").read_text().strip()


def _share_on_single_threads(epoch):
    """All but the pool's time and the reading of a window's parts."""
    reading, read = [], indexed._Loader.read

    def timed_read(loader, part):
        began = time.thread_time()
        read(loader, part)
        reading.append(time.thread_time() - began)

    with mock.patch.object(indexed._Loader, "read", timed_read):
        total, pool = time.process_time(), _pool_seconds()
        epoch()
        total, pool = time.process_time() - total, _pool_seconds() - pool
    return 1 - (pool + sum(reading)) / total


def _share_holding_the_gil(epoch):
    """py-spy counts the moments at which some thread holds it, even one that is waiting for a core."""
    with tempfile.NamedTemporaryFile("r") as output:
        options = ["--gil", "--nonblocking", "--format", "raw", "--rate", SAMPLES_A_SECOND, "--duration", SECONDS]
        command = [pathlib.Path(sys.executable).with_name("py-spy"), "record", *options, "--pid", os.getpid()]
        spy = subprocess.Popen([*map(str, command), "--output", output.name], stdout=subprocess.DEVNULL)
        began, cpu = time.perf_counter(), time.process_time()
        while spy.poll() is None:
            epoch()
        busy_cores = (time.process_time() - cpu) / (time.perf_counter() - began)
        samples = sum(int(line.split()[-1]) for line in output)
    return samples / (SAMPLES_A_SECOND * SECONDS) / busy_cores if spy.returncode == 0 else math.nan


def serial_section():
    for name, parser in itertools.product(("narrow", "wide", "tokens"), ("tensorflow", "compiled")):
        epoch = epoch_of(ours(WORKLOADS[name], tuning=keras_dsops.Tuning(parser=parser)))
        epoch()
        report(f"{name}, {parser}: CPU time on single threads", 100 * _share_on_single_threads(epoch), unit="%")
        report("    and holding the GIL", 100 * _share_holding_the_gil(epoch), unit="%")
