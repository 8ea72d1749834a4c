"""Records a second on 1, 2, 4 and so on of the machine's cores. Each count has a process that is bound to them.

`python -m benchmarks.cores` runs it alone, with `format="numpy"` only if there is no TensorFlow. So the package itself
writes this data.
"""

import importlib.util
import io
import itertools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

import numpy as np
import PIL.Image

import keras_dsops

ROOT = pathlib.Path(os.environ.get("BENCH_DATA", "build/bench")).resolve() / "cores"
BYTES = 2**30  # Of each workload, as links to one shard.
EPOCHS = 3
TARGET = 6  # On 16 cores, against 2.


def _wide(rng):
    floats = {f"float_{n}": rng.random(80_000, np.float32) for n in range(13)}
    return floats | {f"int_{n}": rng.integers(0, 100_000, 80_000) for n in range(28)}


def _jpegs(rng):
    def encoded():
        picture = PIL.Image.fromarray(rng.integers(0, 256, (45, 60, 3), np.uint8)).resize((500, 375))
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    return {"image": [encoded() for _ in range(800)]}


# What makes the columns of a shard, its compression, and the arguments of the call.
WORKLOADS = {
    "narrow": (lambda rng: {name: rng.random(800_000, np.float32) for name in "abcd"}, None, {}),
    "wide": (_wide, None, {}),
    "tokens": (lambda rng: {"tokens": rng.integers(0, 30_000, (160_000, 128))}, None, {}),
    "wide, gzip": (_wide, "GZIP", {}),
    "jpeg": (_jpegs, None, {"features": {"image": keras_dsops.Image(224, random_crop=0.3)}, "batch_size": 64}),
}


def _files(name):
    (make, compression, _), directory = WORKLOADS[name], ROOT / name
    if not (directory / "_SUCCESS").exists():
        columns, shard = make(np.random.default_rng(0)), ROOT / f"{name}.tfrecord"
        keras_dsops.write_tfrecords(shard, columns, compression=compression, overwrite=True)
        directory.mkdir(exist_ok=True)
        for number in range(BYTES // (4 if compression or "image" in columns else 1) // shard.stat().st_size):
            (directory / f"part-{number:05d}").hardlink_to(shard)
        (directory / "_SUCCESS").touch()
    return directory


def _records_a_second(name, format):
    dataset = keras_dsops.parsed_tfrecords(_files(name), **{"batch_size": 1024} | WORKLOADS[name][2], format=format)
    next(iter(dataset))
    rates = []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        sum(1 for _ in dataset)
        rates.append(dataset.num_records / (time.perf_counter() - began))
    return statistics.median(rates)


def cores_section():
    cores = sorted(os.sched_getaffinity(0))
    counts = sorted({len(cores), *(2**power for power in range(len(cores).bit_length()))})
    for name in WORKLOADS:
        keras_dsops.build_index(_files(name))
    for format in ["numpy", *["tf"] * bool(importlib.util.find_spec("tensorflow"))]:
        rates = {count: _in_child(format, cores[:count]) for count in counts}
        for name, count in itertools.product(WORKLOADS, counts):
            rate, ratio = rates[count][name], rates[count][name] / rates[min(2, counts[-1])][name]
            verdict = f"  {'met' if ratio >= TARGET else 'MISSED'}: at least {TARGET}x" * (count == 16)
            print(f"  {f'{name}, {format}, {count} cores':<40}{rate:14,.0f} a second{ratio:8.2f}x{verdict}", flush=True)


def _in_child(format, cores):
    command = [sys.executable, "-m", "benchmarks.cores", format]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    return json.loads(done.stdout)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({name: _records_a_second(name, sys.argv[1]) for name in WORKLOADS}))
    else:
        cores_section()
