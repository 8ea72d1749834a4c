"""Time and memory of `convert` and `stats` at ten times the data. Each is measured in a fresh process."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import tensorflow as tf

from benchmarks.racing import report, timed
from benchmarks.workloads import WORKLOADS
from keras_dsops.tools.main import main

PARQUET_ROWS = 400_000
IMAGES = 1000


def _parquet(directory, scale):
    rng, rows = np.random.default_rng(0), PARQUET_ROWS // 20
    columns = {f"float_{n}": rng.random(rows, np.float32) for n in range(8)} | {"label": rng.integers(0, 9, rows)}
    table = pyarrow.table(columns | {"city": rng.integers(0, 999, rows).astype(str)})
    path = f"{directory}/table-{scale}.parquet"
    pyarrow.parquet.write_table(pyarrow.concat_tables([table] * round(20 * scale)), path)
    return path


def _folder(directory, scale):
    records = tf.data.TFRecordDataset(WORKLOADS["jpeg"].files).repeat().take(round(IMAGES * scale))
    for number, record in enumerate(records.as_numpy_iterator()):
        os.makedirs(folder := f"{directory}/photos-{scale}/{number % 10}", exist_ok=True)
        with open(f"{folder}/{number}.jpg", "wb") as file:
            file.write(tf.train.Example.FromString(record).features.feature["image"].bytes_list.value[0])
    return f"{directory}/photos-{scale}"


def _linked(name):
    return lambda directory, scale: WORKLOADS[name].files[0] if scale < 1 else str(WORKLOADS[name].linked(8 * scale))


def _measure(warm_up, command):
    """Runs in the child. The baseline is the process after the same command on a little data."""
    process, peak = psutil.Process(), [0]

    def watch():
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.005)

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main(warm_up) == 0
        baseline = process.memory_info().rss
        threading.Thread(target=watch, daemon=True).start()
        seconds = timed(lambda: main(command) == 0 or sys.exit(1))
    print(json.dumps({"seconds": seconds, "peak": peak[0], "baseline": baseline}), flush=True)


CASES = {
    "convert, images": (_folder, ["convert"]),
    "convert, Parquet": (_parquet, ["convert"]),
    "convert --shuffle, wide": (_linked("wide"), ["convert", "--shuffle"]),
    "stats, wide": (_linked("wide"), ["stats"]),
    "stats, JPEG": (_linked("jpeg"), ["stats"]),
}


def commands_section():
    for name, (make, arguments) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            dest = [f"{directory}/out/", "--overwrite"] * (arguments[0] == "convert")
            warm_up, *commands = ([*arguments, str(make(directory, scale)), *dest] for scale in (0.05, 1, 10))
            children = ([sys.executable, "-m", __name__, json.dumps([warm_up, command])] for command in commands)
            once, tenfold = (
                json.loads(subprocess.run(each, stdout=subprocess.PIPE, check=True).stdout) for each in children
            )
        report(f"{name}: time", once["seconds"], unit=" s")
        report("    time at ten times the data", tenfold["seconds"] / once["seconds"], at_most=11)
        report("    peak memory of the process there", tenfold["peak"] / once["peak"], at_most=1.1)
        for size, each in (("once", once), ("ten times", tenfold)):
            report(f"    peak above the baseline, {size}", (each["peak"] - each["baseline"]) / 2**20, unit=" MiB")


if __name__ == "__main__":
    _measure(*json.loads(sys.argv[1]))
