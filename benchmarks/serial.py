"""The share of an epoch's CPU time that more cores would not shorten. py-spy needs permission to trace."""

import itertools
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import keras_dsops
from benchmarks.racing import epoch_of, ours, report
from benchmarks.workloads import WORKLOADS

SECONDS = 4
SAMPLES_A_SECOND = 200
WAYS = {"tf": {}, "compiled": {"tuning": keras_dsops.Tuning(parser="compiled")}, "numpy": {"format": "numpy"}}


def _share_in_the_loop(epoch):
    """Of the thread that takes the batches."""
    total, own = time.process_time(), time.thread_time()
    epoch()
    return (time.thread_time() - own) / (time.process_time() - total)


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
    for name, way in itertools.product(("narrow", "wide", "tokens", "jpeg"), WAYS):
        if way == "compiled" and WORKLOADS[name].has_images:
            continue
        epoch = epoch_of(ours(WORKLOADS[name], **WAYS[way]))
        epoch()
        report(f"{name}, {way}: CPU time in the user's loop", 100 * _share_in_the_loop(epoch), unit="%")
        report("    holding the GIL, in any thread", 100 * _share_holding_the_gil(epoch), at_most=5, unit="%")
