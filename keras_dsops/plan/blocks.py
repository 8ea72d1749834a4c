"""Blocks of consecutive records, and the order in which an epoch visits them."""

import dataclasses
import functools

import numpy as np

from keras_dsops.plan import hashing

BLOCKS_PER_WINDOW = 256
OPEN_FILES = 32

# Bytes of offsets and sorting that a record costs while it is in a window.
RECORD_OVERHEAD = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Each array has one entry a block, in file order.

    Attributes:
        file: The number of its file.
        records: How many of the dataset's records it holds.
        size: The bytes of memory that it takes in a window.
        sequential: Whether its file is compressed, and so is best read front to back.
    """

    file: np.ndarray
    records: np.ndarray
    size: np.ndarray
    sequential: np.ndarray

    @functools.cached_property
    def first_records(self) -> np.ndarray:
        """The number, in the whole dataset, of each block's first record."""
        return starts_of(self.records)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of several stretches starts, if they are laid end to end."""
    return np.cumsum(lengths) - lengths


def ranges_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[i]` consecutive numbers from each `starts[i]`, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def block_bytes(window_bytes: int, total_bytes: int) -> int:
    return min(max(min(window_bytes, total_bytes) // BLOCKS_PER_WINDOW, 1), 2**20)


def cut_at_marks(records: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Chooses the marks of a file that bound its blocks: about `size` apart, and around any damage."""
    chosen = np.diff(offsets // size, prepend=-1) > 0
    gaps = np.flatnonzero(np.diff(records) == 0)
    chosen[np.concatenate([gaps, gaps + 1, [-1]])] = True
    return np.flatnonzero(chosen)


def queue_files(sizes: np.ndarray, count: int, seed: int) -> list[list[int]]:
    """Shuffles files into at most `count` queues of about equal size. One file of each queue is open at a time."""
    queues: list[list[int]] = [[] for _ in range(min(count, len(sizes)))]
    queue_sizes = np.zeros(len(queues))
    for file in hashing.permutation(hashing.derive(seed, "files"), len(sizes)).tolist():
        shortest = int(queue_sizes.argmin())
        queues[shortest].append(file)
        queue_sizes[shortest] += sizes[file] + 1
    return queues


def visiting_times(blocks: Blocks, seed: int, open_files: int = OPEN_FILES) -> np.ndarray:
    """Keys for a random order that keeps each sequential file front to back, with few of them open at a time.

    Each block draws a time between 0 and 1. A sequential one draws it within its own stretch of its queue.
    """
    times = hashing.uniform(hashing.derive(seed, "blocks"), np.arange(len(blocks.file)))
    sequential = np.flatnonzero(blocks.sequential)
    if len(sequential):
        by_file = np.split(sequential, np.flatnonzero(np.diff(blocks.file[sequential])) + 1)
        for queue in queue_files(np.array([blocks.size[ids].sum() for ids in by_file]), open_files, seed):
            ids = np.concatenate([by_file[file] for file in queue])
            ends = np.cumsum(blocks.size[ids])
            times[ids] = (ends - times[ids] * blocks.size[ids]) / ends[-1]
    return times
