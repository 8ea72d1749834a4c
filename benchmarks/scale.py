"""Growth with the size of the data: time, memory, start-up and resuming. Memory is measured in fresh processes."""

import json
import subprocess
import sys
import threading
import time

import psutil

import keras_dsops
from benchmarks.racing import epoch_of, race, report, timed
from benchmarks.workloads import WORKLOADS, Workload, narrow

BUDGET = 32 * 2**20
SMALL = Workload(narrow, 10_000)


def _open(files, **keywords):
    return keras_dsops.parsed_tfrecords(files, label="label", batch_size=1024, seed=0, **keywords)


def _copies(workload, count):
    directory = workload.linked(count)
    keras_dsops.build_index(directory)
    return str(directory)


def _measure(files, epochs, budget):
    """Runs in the child. The baseline is the process after it has read a tiny data set."""
    epoch_of(_open(SMALL.files))()
    process = psutil.Process()
    baseline, peaks, seconds = process.memory_info().rss, [0], []

    def watch():
        while True:
            peaks[-1] = max(peaks[-1], process.memory_info().rss - baseline)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    dataset = _open(files, tuning=keras_dsops.Tuning(memory_budget=budget))
    next(iter(dataset))
    first_batch = time.perf_counter() - began
    for _ in range(epochs):
        peaks.append(0)
        seconds.append(epoch_of(dataset)())
    print(json.dumps({"first_batch": first_batch, "peaks": peaks[1:], "seconds": seconds}), flush=True)


def measure_in_child(files, epochs, budget):
    command = [sys.executable, "-m", "benchmarks.scale", files, str(epochs), str(budget)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def growth_section():
    workload, tuning = WORKLOADS["narrow"], keras_dsops.Tuning(memory_budget=BUDGET)
    once, tenfold = _copies(workload, 8), _copies(workload, 80)
    seconds = race({files: epoch_of(_open(files, tuning=tuning)) for files in (once, tenfold)})
    report("time of an epoch at ten times the data", seconds[tenfold] / seconds[once], at_most=10)
    peaks = measure_in_child(tenfold, 20, BUDGET)["peaks"]
    report("peak memory at ten times the data, against `memory_budget`", max(peaks) / BUDGET, at_most=3)
    report("peak of epochs 16-20, against that of epochs 1-5", max(peaks[15:]) / max(peaks[:5]), at_most=1.1)
    peaks = measure_in_child(tenfold, 20, keras_dsops.Tuning().memory_budget)["peaks"]
    report("    with the default `memory_budget`", max(peaks[15:]) / max(peaks[:5]), at_most=1.1)


def startup_section():
    budget = keras_dsops.Tuning().memory_budget
    few = measure_in_child(_copies(WORKLOADS["narrow"], 8), 0, budget)
    report("call to first batch, 8 shards", few["first_batch"], at_most=1, unit=" s")
    many = measure_in_child(_copies(Workload(narrow, 80_000), 2000), 1, budget)
    report("call to first batch, 2,000 shards, 20 million records", many["first_batch"], at_most=3, unit=" s")
    report("peak memory of that epoch, against `memory_budget`", max(many["peaks"]) / budget, at_most=3)


def resume_section():
    dataset = _open(_copies(WORKLOADS["narrow"], 80))
    start = dataset.get_position()

    def first_batch_at(step):
        def run():
            dataset.set_position(start | {"step": step})
            iterator = iter(dataset)
            return timed(lambda: next(iterator))

        return run

    seconds = race({"start": first_batch_at(0), "late": first_batch_at(len(dataset) * 9 // 10)})
    report("first batch at 90% of 8 million records, against at 0%", seconds["late"] / seconds["start"], at_most=2)


if __name__ == "__main__":
    _measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
