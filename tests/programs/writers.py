"""Starts writers for each line of its input, and prints how they ended.

A line is a list of jobs. Each writes twelve ids from `first` on, after `pause` seconds, and dies after `life` seconds.
"""

import json
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings

import numpy as np
import s3fs  # noqa: F401

from keras_dsops import storage, write_tfrecords

REFUSED = 3


def work(start, target, first, shards, overwrite=True, pause=0, life=0):
    storage.exists(target)  # So that the connection is made before the race.
    os.write(start[0], b".")
    os.read(start[1], 1)
    time.sleep(pause)
    signal.setitimer(signal.ITIMER_REAL, life)  # With no handler, SIGALRM ends a process as SIGKILL does.
    try:
        write_tfrecords(target, {"id": np.arange(first, first + 12)}, num_shards=shards, overwrite=overwrite)
    except FileExistsError:
        return REFUSED
    return 0


def fork(start, job):
    if child := os.fork():
        return child
    try:
        os._exit(work(start, **job))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run(jobs):
    (are_ready, is_ready), (may_start, start) = os.pipe(), os.pipe()
    children = [fork((is_ready, may_start), job) for job in jobs]
    for _ in jobs:
        os.read(are_ready, 1)
    began = time.monotonic()
    os.write(start, b"." * len(jobs))
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    for descriptor in (are_ready, is_ready, may_start, start):
        os.close(descriptor)
    return statuses, time.monotonic() - began


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:  # Loads what each writer would otherwise load for itself.
        write_tfrecords(directory, {"id": np.arange(12)})
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
