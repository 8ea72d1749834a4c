"""Plans over made-up blocks, and the record numbers that they give."""

import itertools

import numpy as np
from hypothesis import strategies as st

from keras_dsops.plan import hashing
from keras_dsops.plan.blocks import Blocks
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import WHOLE, BatchSpec, Epoch, windows_for

# For each file, the records of each block, and whether it is compressed.
files = st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.booleans()), min_size=1, max_size=6)
windows = st.sampled_from([1, 100_000, 600_000, 10**9])


def make_blocks(files, record_bytes=5000):
    records = np.array([count for counts, _ in files for count in counts])
    file = np.repeat(np.arange(len(files)), [len(counts) for counts, _ in files])
    return Blocks(file, records, records * record_bytes, np.array([sequential for _, sequential in files])[file])


def make_plan(blocks, batch_size, window_bytes, seed=0, drop=False, sample=None):
    batching = BatchSpec(batch_size, "drop" if drop else "keep", seed is not None)
    return EpochPlan(blocks, batching, window_bytes, sample=sample)


def epoch_of(seed, number):
    return Epoch(hashing.derive(seed, number), number, hashing.derive(seed))


def planned_batches(plan, blocks, epoch, start=0, share=WHOLE):
    found = []
    for window in windows_for(plan, epoch, start, share):
        order = window.renumbered(blocks.first_records[window.blocks]).tolist()
        assert window.steps.start == start + len(found) and len(set(window.blocks)) == len(window.blocks)
        found += [order[begin:end] for begin, end in itertools.pairwise(window.batch_starts)]
    return found


def bytes_read(plan, blocks, epoch, share=WHOLE):
    """Against the size of the data."""
    return sum(blocks.size[window.blocks].sum() for window in windows_for(plan, epoch, 0, share)) / blocks.size.sum()
