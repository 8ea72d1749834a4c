"""A second call and its first batch at 10^8 records and at 10^4 shards, against a hundredth of each; and its memory."""

import functools
import gc
import itertools
import threading
import tracemalloc

import numpy as np

import keras_dsops
from benchmarks.racing import ROUNDS, no_index, race, report, timed
from benchmarks.workloads import ROOT

# The records of a shard, and the shards of the small and of the large data set.
SIZES = {"10^8 records": (10**6, 1, 100), "10^4 shards": (1000, 100, 10**4)}
WAYS = {
    "plain": {},
    "where": {"where": lambda f: f["a"] < 0.5},
    "sample": {"sample": lambda f: np.where(f["a"] < 0.1, 2.5, 0.5)},
    "Bucket": {"batching": keras_dsops.Bucket("tokens")},
    "Pack": {"batching": keras_dsops.Pack("tokens", 64)},
}


def shards_of(records, count):
    """Links to one shard, whose records have a number and a list of 1 to 16 tokens."""
    directory, shard = ROOT / f"short-{records}-in-{count}-shards", ROOT / f"short-{records}.tfrecord"
    if not shard.exists():
        rng = np.random.default_rng(0)
        tokens = np.split(rng.integers(1, 100, (ends := rng.integers(1, 17, records).cumsum())[-1]), ends[:-1])
        keras_dsops.write_tfrecords(shard, {"a": rng.random(records, np.float32), "tokens": tokens})
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(exist_ok=True)
        for number in range(count):
            (directory / f"part-{number:05d}-of-{count:05d}").hardlink_to(shard)
        (directory / "_SUCCESS").touch()
    return directory


def call_and_first_batch(files, way, format):
    dataset = keras_dsops.parsed_tfrecords(files, inputs="tokens", batch_size=256, seed=0, format=format, **WAYS[way])
    next(iter(dataset))
    return dataset


def _memory(files, way):
    """That of NumPy and Python: at the peak, and what stays. The windows are in both."""
    gc.collect()
    earlier_threads = set(threading.enumerate())
    tracemalloc.start()
    dataset = call_and_first_batch(files, way, "numpy")
    held, peak = tracemalloc.get_traced_memory()
    del dataset
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join()  # Python can crash if tracing stops while a thread allocates without the GIL.
    tracemalloc.stop()
    return np.array([peak, held])


def size_section():
    for (size, (records, *counts)), way in itertools.product(SIZES.items(), WAYS):
        small, large = (shards_of(records, count) for count in counts)
        call_and_first_batch(large, way, "numpy")
        with no_index():
            first = timed(functools.partial(call_and_first_batch, large, way, "numpy"))
        report(f"{size}, {way}: the first call, with nothing stored", first, unit=" s")
        for format in ("tf", "numpy"):
            calls = {files: functools.partial(call_and_first_batch, files, way, format) for files in (small, large)}
            calls[small]()
            seconds = race({files: functools.partial(timed, call) for files, call in calls.items()}, min(ROUNDS, 3))
            report(f"    {format}: a later one, against a hundredth", seconds[large] / seconds[small], at_most=3)
        added = (seconds[large] - seconds[small]) / (counts[1] - counts[0])
        if "records" in size:
            report("    time for each added record", added / records * 1e9, unit=" ns")
            peak, held = (_memory(large, way) - _memory(small, way)) / (records * (counts[1] - counts[0]))
            report("    peak memory for each added record", peak, at_most=8, unit=" B")
            report("    memory that stays, for each", held, at_most=8, unit=" B")
        else:
            report("    time for each added shard", added * 1e6, unit=" us")
