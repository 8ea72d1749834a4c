"""An epoch as a list of windows, each a whole number of batches that can be read on its own.

A window is split into lanes. Each lane has its own blocks, is shuffled by record, and fills a fixed range
of rows in every batch. So the batches do not depend on the number of workers, and yet a worker, which
needs only some rows of each batch, reads only some lanes.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from keras_dsops.plan import hashing
from keras_dsops.plan.blocks import OPEN_FILES, Blocks, shuffle_blocks

MAX_LANES = 32
_MIN_BYTES_FOR_LANES = 2**20


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows of each batch that belong to replicas `first` to `stop - 1`, out of `replicas`."""

    first: int = 0
    stop: int = 1
    replicas: int = 1

    def rows(self, batch_size: int) -> range:
        return range(-(-batch_size * self.first // self.replicas), -(-batch_size * self.stop // self.replicas))


WHOLE = Share()


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """Records `starts[i]` to `stops[i] - 1` of `blocks[i]`, end to end, and how to make batches of them.

    Once each lane is shuffled, batch `s` is the positions `base + s * stride`, and the short batch is `tail`.
    """

    blocks: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    key: int | None
    origin: int
    lane_bounds: np.ndarray
    base: np.ndarray
    stride: np.ndarray
    full_steps: int
    tail: np.ndarray
    first_step: int
    finished_files: frozenset[int]

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + self.full_steps + bool(len(self.tail)))

    def order(self) -> np.ndarray:
        """Positions in the window's records, in the order they are delivered."""
        rows = np.append(self.base + np.arange(self.full_steps)[:, None] * self.stride, self.tail)
        if self.key is None:
            return rows
        lanes = itertools.pairwise(self.lane_bounds.tolist())
        return np.concatenate([a + hashing.permutation(self.key, b - a, self.origin + a) for a, b in lanes])[rows]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    blocks: Blocks
    batch_size: int
    window_bytes: int
    drop_remainder: bool = False
    share: Share = WHOLE
    open_files: int = OPEN_FILES

    def windows(self, key: int | None, start_step: int = 0) -> Iterator[Window]:
        """The epoch that `key` stands for (`None`: file order), from batch `start_step` on."""
        blocks = self.blocks
        order = np.arange(len(blocks.file)) if key is None else shuffle_blocks(blocks, key, self.open_files)
        ends = np.cumsum(blocks.records[order])
        file_ends = np.zeros(blocks.file.max() + 1, np.int64)
        np.maximum.at(file_ends, blocks.file[order], ends)
        bounds = self._window_bounds(order, ends)
        is_small = len(bounds) == 2 and blocks.size.sum() < _MIN_BYTES_FOR_LANES
        lanes = 1 if key is None or is_small else self._lane_count(len(order) // (len(bounds) - 1))
        for number, (begin, end) in enumerate(itertools.pairwise(bounds)):
            steps = (end - begin) // self.batch_size if self.drop_remainder else -((begin - end) // self.batch_size)
            skipped = max(start_step - begin // self.batch_size, 0)
            if skipped >= steps:
                continue
            near = slice(np.searchsorted(ends, begin, "right"), np.searchsorted(ends, end) + 1)
            counts = blocks.records[order[near]]
            before = int(ends[near][0] - counts[0])
            pieces = _clip(np.stack([order[near], np.zeros_like(counts), counts]), begin - before, end - before)
            window_key = None if key is None else hashing.derive(key, "window", number)
            if window_key is not None:
                pieces = pieces[:, hashing.permutation(hashing.derive(window_key), pieces.shape[1])]
            finished = frozenset(np.flatnonzero((file_ends > begin) & (file_ends <= end)).tolist())
            yield self._window(pieces, window_key, lanes, begin // self.batch_size, skipped, finished)

    def _window_bounds(self, order: np.ndarray, ends: np.ndarray) -> list[int]:
        sizes = np.cumsum(self.blocks.size[order])
        count = int(max(-(-sizes[-1] // self.window_bytes), (ends[-1] >> (hashing.POSITION_BITS - 1)) + 1))
        count = min(count, -(-int(ends[-1]) // self.batch_size))
        cuts = np.interp(np.arange(1, count) * (sizes[-1] / count), np.append(0, sizes), np.append(0, ends))
        cuts = cuts.astype(np.int64) // self.batch_size * self.batch_size
        return sorted({0, *cuts.tolist(), int(ends[-1])})

    def _lane_count(self, blocks_per_window: int) -> int:
        most = min(MAX_LANES, max(self.batch_size // 2, min(self.batch_size, 4)), max(blocks_per_window // 2, 1))
        return 1 << (most.bit_length() - 1)

    def _window(
        self, pieces: np.ndarray, key: int | None, lanes: int, step: int, skipped: int, finished: frozenset[int]
    ) -> Window:
        full_steps, remainder = divmod(int((pieces[2] - pieces[1]).sum()), self.batch_size)
        row_bounds = -(-self.batch_size * np.arange(lanes + 1) // lanes)
        tail_bounds = -(-remainder * np.arange(lanes + 1) // lanes)
        lane_bounds = full_steps * row_bounds + tail_bounds

        rows = np.array(self.share.rows(self.batch_size), np.int64)
        lane = np.searchsorted(row_bounds, rows, "right") - 1
        stride = np.diff(row_bounds)[lane]
        base = lane_bounds[lane] + rows - row_bounds[lane] + skipped * stride

        tail_rows = np.array(self.share.rows(0 if self.drop_remainder else remainder), np.int64)
        tail_lane = np.searchsorted(tail_bounds, tail_rows, "right") - 1
        tail = lane_bounds[tail_lane + 1] - tail_bounds[tail_lane + 1] + tail_rows
        if remainder and not self.drop_remainder and not len(tail):
            # This worker has no row in the short batch but must take the step, so it gets a filler.
            tail = np.minimum(lane_bounds[lane[:1]], lane_bounds[-1] - 1)
            tail_lane = np.searchsorted(lane_bounds, tail, "right") - 1

        needed = np.append(lane if full_steps > skipped else lane[:0], tail_lane)
        lane_bounds = lane_bounds[needed.min() : needed.max() + 2]
        origin = int(lane_bounds[0])
        blocks, starts, stops = _clip(pieces, origin, int(lane_bounds[-1]))
        return Window(
            blocks=blocks,
            starts=starts,
            stops=stops,
            key=key,
            origin=origin,
            lane_bounds=lane_bounds - origin,
            base=base - origin,
            stride=stride,
            full_steps=full_steps - skipped,
            tail=tail - origin,
            first_step=step + skipped,
            finished_files=finished,
        )


def _clip(pieces: np.ndarray, begin: int, end: int) -> np.ndarray:
    """Positions `begin` to `end - 1` of pieces laid end to end. A piece is a column: block, start, stop."""
    blocks, starts, stops = pieces
    after = np.cumsum(stops - starts)
    before = after - (stops - starts)
    clipped = np.stack([blocks, starts + np.maximum(begin - before, 0), stops - np.maximum(after - end, 0)])
    return clipped[:, clipped[1] < clipped[2]]
