"""A mix of 100 sources that are parsed alike, against one dataset of the same files. Each runs in a new process."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import psutil

import keras_dsops
from benchmarks.racing import report
from benchmarks.workloads import Workload, narrow

SOURCES = 100


def _files():
    return sorted(map(str, Workload(narrow, 160_000).linked(SOURCES).glob("part-*")))


@contextlib.contextmanager
def _most_added_threads():
    process, is_done = psutil.Process(), threading.Event()
    before, most = process.num_threads() + 1, [0]

    def watch():
        while not is_done.wait(0.001):
            most[0] = max(most[0], process.num_threads() - before)

    threading.Thread(target=watch).start()
    yield most
    is_done.set()


def _measure(format, is_mixed):
    def opened(files):
        return keras_dsops.parsed_tfrecords(files, label="label", batch_size=1024, seed=0, format=format)

    files = _files()
    sum(1 for _ in opened(files[0]))
    times = [time.perf_counter()]
    sources = list(map(opened, files if is_mixed else [files]))
    times.append(time.perf_counter())
    next(iter(dataset := keras_dsops.mix(sources, [1] * SOURCES) if is_mixed else sources[0]))
    times.append(time.perf_counter())
    time.sleep(1)  # The threads of that pass end.
    with _most_added_threads() as most:
        sum(1 for _ in dataset)
    return {"calls": times[1] - times[0], "start": times[2] - times[1], "threads": most[0]}


def many_sources_section():
    keras_dsops.build_index(_files())
    for format in ("tf", "numpy"):
        commands = ([sys.executable, "-m", "benchmarks.many_sources", format, how] for how in ("mix", "one"))
        mixed, one = (json.loads(subprocess.run(each, stdout=subprocess.PIPE, check=True).stdout) for each in commands)
        report(f"{format}: the {SOURCES} calls of `parsed_tfrecords`", mixed["calls"], unit=" s")
        report("    from `mix` to its first batch", mixed["start"], unit=" s")
        report("    the most threads that an epoch adds", mixed["threads"], at_most=one["threads"], unit="")


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2] == "mix")))
