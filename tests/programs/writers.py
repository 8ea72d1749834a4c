"""Gives jobs to writer processes for each line of its input, and prints how they ended.

A line is a list of jobs. Each writes twelve ids from `first` on, after `pause` seconds, and dies after `life` seconds.
A writer serves one job after another until it dies, because connecting to S3 costs more than a job.
"""

import asyncio
import json
import multiprocessing
import signal
import sys
import tempfile
import time
import warnings

import fsspec
import numpy as np

from keras_dsops import storage, write_tfrecords
from tests.support import shared_store

REFUSED = 3


def write(target, first, shards, overwrite=True, pause=0, life=0):
    time.sleep(pause)
    signal.setitimer(signal.ITIMER_REAL, life)  # With no handler, SIGALRM ends a process as SIGKILL does.
    try:
        write_tfrecords(target, {"id": np.arange(first, first + 12)}, num_shards=shards, overwrite=overwrite)
    except FileExistsError:
        return REFUSED
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return 0


def serve(connection):
    while True:
        job = connection.recv()
        storage.exists(job["target"])  # So that the connection is made before the race.
        connection.send("ready")
        connection.recv()
        connection.send(write(**job))


class Writer:
    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def status(self):
        try:
            return self.connection.recv()
        except EOFError:
            self.process.join()
            return self.process.exitcode


def run(writers, jobs):
    """Gives the status of each job, and the seconds that they took."""
    writers[:] = [writer for writer in writers if writer.process.is_alive()]
    writers += [Writer() for _ in jobs[len(writers) :]]
    busy = writers[: len(jobs)]
    for writer, job in zip(busy, jobs, strict=True):
        writer.connection.send(job)
    for writer in busy:
        writer.connection.recv()
    began = time.monotonic()
    for writer in busy:
        writer.connection.send("go")
    return [writer.status() for writer in busy], time.monotonic() - began


async def load_the_description_of_s3():
    import aiobotocore.session
    import s3fs  # noqa: F401

    session = aiobotocore.session.AioSession()
    async with session.create_client("s3") as client:  # It sends no request.
        client.get_paginator("list_objects_v2")
    fsspec.config.conf["s3"] = {"session": session}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    shared_store.register()
    # What is loaded here, no writer has to load for itself.
    with tempfile.TemporaryDirectory() as directory:
        write_tfrecords(directory, {"id": np.arange(12)})
    if "s3" in sys.argv:
        asyncio.run(load_the_description_of_s3())
    writers = []
    for line in sys.stdin:
        print(json.dumps(run(writers, json.loads(line))), flush=True)
