"""A peer's process. It answers each line of its input with the seconds of one epoch.

A peer's module has `epochs(job)`, which gives a function that returns the batches of the next epoch.
"""

import importlib
import json
import os
import sys
import time

import numpy as np

from benchmarks.loader_peers.job import Job


def warm_up(job, batches):
    """Checks what would be too slow to check in a timed epoch: the arrays, the shuffle, and each record once."""
    ids = []
    for batch in batches:
        found = {name: (array.dtype, array.shape[1:]) for name, array in batch.items()}
        assert found == job.arrays, f"A batch holds {found}, and not {job.arrays}."
        if "id" in job.features:
            ids += (batch["x"][:, job.inputs.index("id")] if job.stacked else batch["id"]).tolist()
    if "id" in job.features:
        assert sorted(ids) == list(range(job.records)), "An epoch did not have every record once."
        assert np.mean(np.diff(ids) == 1) < 0.1, "An epoch was not shuffled."


def timed_epoch(job, epoch):
    began = time.perf_counter()
    records = sum(len(batch["label"]) for batch in epoch())
    seconds = time.perf_counter() - began
    assert records == job.records, f"An epoch had {records} of {job.records} records."
    return seconds


def main(module, description):
    # Libraries print, so the answers get the real output to themselves.
    with open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)
        # Forked workers would keep the pipe open, and hide that this process has died.
        os.register_at_fork(after_in_child=answers.close)
        job = Job(**json.loads(description))
        epoch = importlib.import_module(f"{__package__}.{module}").epochs(job)
        warm_up(job, epoch())
        for _ in sys.stdin:
            answers.write(f"{timed_epoch(job, epoch)}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
