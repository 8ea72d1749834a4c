"""Blocks of consecutive records, and the order in which an epoch visits them."""

import dataclasses

import numpy as np

from keras_dsops.plan import hashing

BLOCKS_PER_WINDOW = 256
OPEN_FILES = 32

# Bytes of offsets and sort keys that a record costs while it is in a window.
RECORD_OVERHEAD = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """One entry a block, in file order. `sequential` blocks lie in files that cannot seek."""

    file: np.ndarray
    records: np.ndarray
    size: np.ndarray
    sequential: np.ndarray


def block_bytes(window_bytes: int, total_bytes: int) -> int:
    return min(max(min(window_bytes, total_bytes) // BLOCKS_PER_WINDOW, 1), 2**20)


def cut_at_marks(records: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Chooses the marks of a file that bound its blocks: about `size` apart, and around any damage."""
    chosen = np.diff(offsets // size, prepend=-1) > 0
    gaps = np.flatnonzero(np.diff(records) == 0)
    chosen[np.concatenate([gaps, gaps + 1, [-1]])] = True
    return np.flatnonzero(chosen)


def deal_files(sizes: np.ndarray, hands: int, key: int) -> list[list[int]]:
    """Shuffles files and deals them into at most `hands` lists of about equal size."""
    dealt: list[list[int]] = [[] for _ in range(min(hands, len(sizes)))]
    loads = np.zeros(len(dealt))
    for file in hashing.permutation(hashing.derive(key, "files"), len(sizes)).tolist():
        lightest = int(loads.argmin())
        dealt[lightest].append(file)
        loads[lightest] += sizes[file] + 1
    return dealt


def shuffle_blocks(blocks: Blocks, key: int, open_files: int = OPEN_FILES) -> np.ndarray:
    """A random order that keeps each sequential file front to back, with few of them open at a time."""
    times = hashing.uniform(hashing.derive(key, "blocks"), np.arange(len(blocks.file)))
    sequential = np.flatnonzero(blocks.sequential)
    if len(sequential):
        by_file = np.split(sequential, np.flatnonzero(np.diff(blocks.file[sequential])) + 1)
        for hand in deal_files(np.array([blocks.size[ids].sum() for ids in by_file]), open_files, key):
            ids = np.concatenate([by_file[file] for file in hand])
            ends = np.cumsum(blocks.size[ids])
            times[ids] = (ends - times[ids] * blocks.size[ids]) / ends[-1]
    return np.argsort(times, kind="stable")
