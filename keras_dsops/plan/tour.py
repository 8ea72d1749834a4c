"""The rows of one pass before they are shuffled: the blocks that it visits, laid end to end."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_dsops.plan import hashing
from keras_dsops.plan.blocks import starts_of

MAX_LANES = 32
_MIN_BYTES_FOR_LANES = 2**20

Renumber = Callable[[np.ndarray], np.ndarray]


class Stretch(NamedTuple):
    """Consecutive rows of a tour. `renumber` turns their numbers, from 0, into entries of a `Window`'s `order`."""

    blocks: np.ndarray
    block_records: np.ndarray
    renumber: Renumber


@dataclasses.dataclass(frozen=True, eq=False)
class Tour:
    """Each array has one entry a visit. Here a visit takes each record of its block once.

    Attributes:
        blocks: Its block.
        rows: How many rows it gives.
        sizes: The bytes of memory that it takes in a window.
    """

    blocks: np.ndarray
    rows: np.ndarray
    sizes: np.ndarray

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.rows)

    def cuts(self, window_bytes: int, batch_size: int) -> np.ndarray:
        """The rows that part windows of about equal bytes.

        None has more rows than a shuffle can number, and there are no more windows than batches.
        """
        sizes, total = np.cumsum(self.sizes), int(self._ends[-1])
        count = int(max(-(-sizes[-1] // window_bytes), (total >> (hashing.POSITION_BITS - 1)) + 1))
        count = min(count, -(-total // batch_size))
        cuts = np.interp(np.arange(1, count) * (sizes[-1] / count), np.append(0, sizes), np.append(0, self._ends))
        return cuts.astype(np.int64)

    def lane_count(self, windows: int, batch_size: int) -> int:
        """A power of two, like most numbers of workers. If it can, a lane has two blocks and two rows of a batch."""
        if windows == 1 and self.sizes.sum() < _MIN_BYTES_FOR_LANES:
            return 1
        most = min(MAX_LANES, max(batch_size // 2, min(batch_size, 4)), max(len(self.blocks) // windows // 2, 1))
        return 1 << (most.bit_length() - 1)

    def stretch(self, begin: int, end: int, seed: int | None) -> Stretch:
        """Rows `begin` to `end - 1`. With a `seed`, its visits come in a random order."""
        ends = self._ends
        visits = np.arange(np.searchsorted(ends, begin, "right"), np.searchsorted(ends, end) + 1)
        if seed is not None:
            visits = visits[hashing.permutation(hashing.derive(seed), len(visits))]
        # The first and the last visit may be shared with a neighbouring window.
        rows = self.rows[visits]
        before, after = np.maximum(begin - (ends[visits] - rows), 0), np.maximum(ends[visits] - end, 0)
        return self._stretch_of(visits, _stepping_over(rows, before, after))

    def _stretch_of(self, visits: np.ndarray, renumber: Renumber) -> Stretch:
        """`renumber` gives positions among all rows of these visits."""
        return Stretch(self.blocks[visits], self.rows[visits], renumber)


def _stepping_over(rows: np.ndarray, before: np.ndarray, after: np.ndarray) -> Renumber:
    """From positions among the window's own rows to positions in its whole visits.

    The first `before[i]` and the last `after[i]` of a visit's `rows[i]` belong to other windows.
    """
    starts = np.stack([starts_of(rows), np.cumsum(rows) - after], 1).ravel()
    sizes = np.stack([before, after], 1).ravel()
    gaps = list(zip(starts[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))

    def renumber(positions: np.ndarray) -> np.ndarray:
        for start, size in gaps:
            positions += (positions >= start) * size
        return positions

    return renumber
