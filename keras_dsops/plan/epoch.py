"""The plan that delivers every record once.

An epoch shuffles all blocks, and cuts them into windows of a whole number of batches. A window is split into lanes.
Each lane has its own blocks, is shuffled by record, and fills a fixed range of rows in every batch. So the batches do
not depend on the number of workers, and yet a worker, which needs only some rows of each batch, reads only some lanes.

Saved positions rely on these orders, so they never change.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from keras_dsops import threads
from keras_dsops.plan import hashing
from keras_dsops.plan.blocks import OPEN_FILES, Blocks, shuffle_blocks, starts_of
from keras_dsops.plan.window import Batching, Share, Window

MAX_LANES = 32
_MIN_BYTES_FOR_LANES = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class EpochPlan:
    """`open_files` is how many compressed files are read side by side."""

    blocks: Blocks
    batching: Batching
    window_bytes: int
    open_files: int = OPEN_FILES

    has_full_batches = True

    @functools.cached_property
    def steps(self) -> int:
        return self.batching.steps_for(int(self.blocks.records.sum()))

    def windows(self, epoch_seed: int, first_step: int) -> Iterator[Window]:
        blocks, batch_size, shuffle = self.blocks, self.batching.batch_size, self.batching.shuffle
        visits = shuffle_blocks(blocks, epoch_seed, self.open_files) if shuffle else np.arange(len(blocks.file))
        # From here on, a record is known by its position in the visited blocks, laid end to end.
        ends = np.cumsum(blocks.records[visits])
        bounds = self._window_bounds(visits, ends)
        is_small = len(bounds) == 2 and blocks.size.sum() < _MIN_BYTES_FOR_LANES
        lanes = 1 if is_small else self._lane_count(len(visits) // (len(bounds) - 1))
        for number, (begin, end) in enumerate(itertools.pairwise(bounds)):
            step, steps = begin // batch_size, self.batching.steps_for(end - begin)
            if not steps or step + steps <= first_step:
                continue
            near = slice(np.searchsorted(ends, begin, "right"), np.searchsorted(ends, end) + 1)
            ids, records = visits[near], blocks.records[visits[near]]
            # The first and the last block may be shared with a neighbouring window.
            before, after = np.maximum(begin - (ends[near] - records), 0), np.maximum(ends[near] - end, 0)
            if shuffle:
                seed = hashing.derive(epoch_seed, "window", number)
                mixed = hashing.permutation(hashing.derive(seed), len(ids))
                ids, records, before, after = ids[mixed], records[mixed], before[mixed], after[mixed]
                order = shuffle_in_lanes(seed, end - begin, batch_size, lanes, _stepping_over(records, before, after))
            else:
                order = _stepping_over(records, before, after)(np.arange(end - begin))
            order = order[: steps * batch_size]
            batch_starts = np.minimum(np.arange(steps + 1) * batch_size, len(order))
            yield Window(ids, records, order, batch_starts, step)

    def _window_bounds(self, visits: np.ndarray, ends: np.ndarray) -> list[int]:
        """Windows of about equal bytes. None has more records than a shuffle can number, or less than a batch."""
        sizes, total, batch_size = np.cumsum(self.blocks.size[visits]), int(ends[-1]), self.batching.batch_size
        count = int(max(-(-sizes[-1] // self.window_bytes), (total >> (hashing.POSITION_BITS - 1)) + 1))
        count = min(count, -(-total // batch_size))
        cuts = np.interp(np.arange(1, count) * (sizes[-1] / count), np.append(0, sizes), np.append(0, ends))
        cuts = cuts.astype(np.int64) // batch_size * batch_size
        return sorted({0, *cuts.tolist(), total})

    def _lane_count(self, blocks_per_window: int) -> int:
        """A power of two, like most numbers of workers. If it can, a lane has two blocks and two rows of a batch."""
        batch_size = self.batching.batch_size
        most = min(MAX_LANES, max(batch_size // 2, min(batch_size, 4)), max(blocks_per_window // 2, 1))
        return 1 << (most.bit_length() - 1)


def shuffle_in_lanes(
    seed: int, count: int, batch_size: int, lanes: int, renumber: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Shuffles `renumber(range(count))`. Lane `i` is its `i`th stretch, and fills the `i`th stretch of each batch."""
    full_steps, remainder = divmod(count, batch_size)
    order = np.empty(count, np.int64)
    full_batches, short_batch = order[: count - remainder].reshape(full_steps, batch_size), order[count - remainder :]

    def fill(lane: int) -> None:
        rows, short_rows = (Share(lane, lane + 1, lanes).rows(size) for size in (batch_size, remainder))
        begin, in_full_batches = full_steps * rows.start + short_rows.start, full_steps * len(rows)
        shuffled = renumber(begin + hashing.permutation(seed, in_full_batches + len(short_rows), begin))
        full_batches[:, rows.start : rows.stop] = shuffled[:in_full_batches].reshape(full_steps, len(rows))
        short_batch[short_rows.start : short_rows.stop] = shuffled[in_full_batches:]

    threads.in_parallel(fill, range(lanes), hashing.threads_for(count))
    return order


def _stepping_over(records: np.ndarray, before: np.ndarray, after: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From positions among the window's own records to positions in its whole blocks.

    The first `before[i]` and the last `after[i]` of a block's `records[i]` belong to other windows.
    """
    starts = np.stack([starts_of(records), np.cumsum(records) - after], 1).ravel()
    sizes = np.stack([before, after], 1).ravel()
    gaps = list(zip(starts[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))

    def renumber(positions: np.ndarray) -> np.ndarray:
        for start, size in gaps:
            positions += (positions >= start) * size
        return positions

    return renumber
