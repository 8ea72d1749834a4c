"""`mix`: which rows of each batch come from which source, and the plan by which one source gives its portions.

A source is an endless row of passes, each in a new order. Steps are counted from the start of the run, so an epoch is
only a range of them, and the batches do not depend on how long it is.

Saved positions rely on these orders, so they never change.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_dsops.plan import hashing
from keras_dsops.plan.blocks import RowRange, ranges_of, sorted_by_key, starts_of
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.sampling import PERIOD, Quotas
from keras_dsops.plan.stretches import Sliding
from keras_dsops.plan.window import Arranger, BatchSpec, Epoch, Share, Window

_PHASES = 16  # Divides the period.
_ROWS_OF_PATTERNS_KEPT = 2**23
# Passes over a small source share a window, which costs as much as a few thousand rows do.
_ENOUGH_ROWS = 2**15
_ENOUGH_SEGMENTS = 64
_MOST_STEPS = 2**16  # In a window. A source with a tiny weight could stretch one over billions.


class Pattern(NamedTuple):
    """One worker's rows of a batch.

    Attributes:
        sources: The source of each row.
        firsts, sizes: For each source, where the worker's rows start in its portion, and how many they are.
    """

    sources: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray


class MixPlan:
    """A portion is the rows that one source gives one batch. The portions repeat after `PERIOD` steps."""

    has_full_batches = True
    arranger = sliding = None

    def __init__(self, weights: Sequence[float], batch_spec: BatchSpec, steps: int) -> None:
        self.weights, self.batch_spec, self.steps = np.array(weights) / sum(weights), batch_spec, steps
        self._sizes = Quotas(self.weights * batch_spec.batch_size).at(np.arange(PERIOD))
        self._ends = np.cumsum([np.zeros_like(self._sizes[0]), *self._sizes], 0).T.copy()
        self._pattern = functools.lru_cache(min(_ROWS_OF_PATTERNS_KEPT // batch_spec.batch_size, PERIOD))(_pattern)
        self._own_portions: dict[Share, np.ndarray] = {}

    @property
    def mean_rows(self) -> np.ndarray:
        """Of each source's portions."""
        return self._ends[:, -1] / PERIOD

    def steps_of(self, epoch: Epoch, first_step: int) -> range:
        return range(epoch.number * self.steps + first_step, (epoch.number + 1) * self.steps)

    def rows_before(self, source: int, steps: Any) -> Any:
        return steps // PERIOD * self._ends[source, -1] + self._ends[source, steps % PERIOD]

    def first_step_from(self, source: int, rows: Any) -> Any:
        """The first step before which the source has given this many rows."""
        periods, last = np.divmod(rows - 1, self._ends[source, -1])
        return np.maximum(periods * PERIOD + np.searchsorted(self._ends[source], last, "right"), 0)

    def patterns(self, steps: range, share: Share) -> list[Pattern]:
        sizes = self._sizes[np.arange(steps.start, steps.stop) % PERIOD].tolist()
        return [self._pattern(tuple(own), step % _PHASES, share) for step, own in zip(steps, sizes, strict=True)]

    def sources_of_rows(self, steps: range, share: Share) -> np.ndarray:
        """By step and row."""
        return np.array([pattern.sources for pattern in self.patterns(steps, share)])

    def own_portions(self, steps: range, share: Share, sources: int | slice = slice(None)) -> np.ndarray:
        """The `firsts` and `sizes` of the patterns, by step. Each source asks for them, so they are kept."""
        turns = np.arange(steps.start, steps.stop) % PERIOD
        if share.is_whole:
            return np.array([np.zeros_like(sizes := self._sizes[turns, sources]), sizes])
        if share not in self._own_portions:
            self._own_portions[share] = np.full((2, *self._sizes.shape), -1, np.int32)
        known = self._own_portions[share]
        for turn in np.unique(turns[known[1, turns, -1] < 0]).tolist():
            known[:, turn] = self._pattern(tuple(self._sizes[turn].tolist()), turn % _PHASES, share)[1:]
        return known[:, turns, sources].astype(np.int64)

    def delivered_rows(self, steps: range, share: Share, groups: np.ndarray) -> np.ndarray:
        """By step and group. `groups` has a number for each source. A group with no row gives a padding row."""
        return np.maximum(self.own_portions(steps, share)[1] @ (groups[:, None] == np.arange(groups.max() + 1)), 1)

    def order(self, steps: range, share: Share, groups: np.ndarray) -> np.ndarray:
        """The rows of these batches, among all that the first group delivers for them, then the second, and so on."""
        owners = groups.take(self.sources_of_rows(steps, share))
        return places_by_owner(owners.ravel(), np.full(len(steps), owners.shape[1]), groups.max() + 1).astype(np.int32)


def places_by_owner(owners: np.ndarray, batch_sizes: np.ndarray, count: int) -> np.ndarray:
    """Where each row of some batches stands, once all of the first owner's come first.

    An owner takes a place in a batch even if it has no row there.
    With the batches `a b a` and `a a`, the rows stand as `a a a a b _`, and their places are `0 4 1` and `2 3`.
    """
    steps = len(batch_sizes)
    sizes = np.bincount(owners * steps + np.repeat(np.arange(steps), batch_sizes), minlength=count * steps)
    places = np.empty(len(owners), np.int64)
    places[sorted_by_key(owners)] = ranges_of(starts_of(np.maximum(sizes, 1)), sizes)
    return places


def _pattern(sizes: tuple[int, ...], phase: int, share: Share) -> Pattern:
    """Each source's rows are evenly spaced, so every replica gets its part of them. A lone row moves about."""
    counts = np.array(sizes)
    sources, numbers = np.repeat(np.arange(len(counts)), counts), ranges_of(counts * 0, counts)
    offsets = (phase * 0.618 + np.arange(len(counts)) * 0.414) % 1
    order, own = np.argsort((numbers + offsets[sources]) / counts[sources], kind="stable"), share.rows(len(sources))
    earlier, rows = order[: own.start], order[own.start : own.stop]
    firsts, own_sizes = (np.bincount(sources[part], minlength=len(counts)) for part in (earlier, rows))
    return Pattern(sources[rows].astype(np.min_scalar_type(len(counts))), firsts, own_sizes)


class _Segment(NamedTuple):
    """Rows `begin` to `end - 1` of a source. They belong to one pass, and are shuffled together."""

    begin: int
    end: int
    rows: RowRange
    order: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class _PortionWindow(Window):
    """`order` may go on before and after the batches, and a batch may be empty, until `for_share` has cut it."""

    own_rows: Callable[[Share], np.ndarray]

    def for_share(self, share: Share) -> Window:
        firsts, sizes = self.own_rows(share)
        return self.rows_between(self.batch_starts[:-1] + firsts, self.batch_starts[:-1] + firsts + sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class PortionPlan:
    """The portions of source number `source` in `mix`. `passes` is the plan that it has alone."""

    mix: MixPlan
    source: int
    passes: EpochPlan

    has_full_batches = False

    @property
    def batch_spec(self) -> BatchSpec:
        return self.passes.batch_spec

    @property
    def steps(self) -> int:
        return self.mix.steps

    @property
    def arranger(self) -> Arranger | None:
        return self.passes.arranger

    @property
    def sliding(self) -> Sliding | None:
        return self.passes.sliding

    @property
    def mean_rows(self) -> float:
        return float(self.mix.mean_rows[self.source])

    def windows(self, epoch: Epoch, first_step: int) -> Iterator[Window]:
        steps, origin = self.mix.steps_of(epoch, first_step), epoch.number * self.steps
        is_small = self.passes.blocks.size.sum() <= self.passes.window_bytes
        segments, held = self._segments(epoch.run_seed, self._rows_before(steps.start)), list[_Segment]()
        while steps:
            held.append(next(segments))
            end = held[-1].end
            stop = steps.stop if end >= self._rows_before(steps.stop) else self._first_step_from(end)
            is_enough = not is_small or end - held[0].begin >= _ENOUGH_ROWS or len(held) >= _ENOUGH_SEGMENTS
            if self._rows_before(stop) <= end and (is_enough or stop == steps.stop):
                for first in range(steps.start, stop, _MOST_STEPS):
                    yield self._window(held, range(first, min(first + _MOST_STEPS, stop)), origin)
                steps, held = range(stop, steps.stop), []

    def _rows_before(self, step: int) -> int:
        return int(self.mix.rows_before(self.source, step))

    def _first_step_from(self, rows: int) -> int:
        return int(self.mix.first_step_from(self.source, rows))

    def _segments(self, mix_seed: int, first_row: int) -> Iterator[_Segment]:
        """From the one that holds `first_row` on, without end. Within a pass, they end where a portion does.

        So the portion that one pass begins is finished by a short segment of the next, which needs few blocks.
        """
        passes, run_seed = self.passes, hashing.derive(mix_seed, "source", self.source)
        portion_rows = max(round(self.mean_rows), 1)
        for number in itertools.count(first_row // passes.rows):
            epoch = Epoch(hashing.derive(run_seed, number), number, run_seed)
            block_order, origin, last = passes.block_order(epoch), number * passes.rows, (number + 1) * passes.rows
            cuts = origin + np.append(0, block_order.cuts(passes.window_bytes, portion_rows))
            lanes = block_order.lane_count(len(cuts), portion_rows)
            cuts = self.mix.rows_before(self.source, self.mix.first_step_from(self.source, cuts))
            for begin, end in itertools.pairwise(sorted({origin, *cuts[cuts < last].tolist(), last})):
                if end > first_row:
                    seed = hashing.derive(epoch.seed, "window", begin) if self.batch_spec.shuffle else None
                    rows = block_order.between(begin - origin, end - origin, seed)
                    order = np.arange(end - begin) if seed is None else self._shuffled(seed, begin, end, lanes)
                    segment = _Segment(begin, end, rows, rows.renumber(order))
                    yield segment if seed is None else self._reordered(segment, mix_seed)

    def _portions_between(self, begin: int, end: int) -> tuple[int, np.ndarray]:
        """The first step that has any of these rows, and where among them each portion starts and the last ends."""
        steps = np.arange(self._first_step_from(begin + 1) - 1, self._first_step_from(end) + 1)
        return int(steps[0]), np.clip(self.mix.rows_before(self.source, steps), begin, end) - begin

    def _reordered(self, segment: _Segment, mix_seed: int) -> _Segment:
        if self.arranger is None:
            return segment
        first_step, starts = self._portions_between(segment.begin, segment.end)
        window = Window(segment.rows.blocks, segment.rows.block_records, segment.order, starts, first_step)
        return segment._replace(order=self.arranger.reordered(window, hashing.derive(mix_seed)))

    def _shuffled(self, seed: int, begin: int, end: int, lanes: int) -> np.ndarray:
        """As `shuffle_in_lanes`, for portions, whose sizes differ."""
        if lanes == 1:
            return hashing.permutation(seed, end - begin)
        _, starts = self._portions_between(begin, end)
        edges = [starts[:-1] + Share(replicas=lanes).first_row(lane, np.diff(starts)) for lane in range(lanes + 1)]
        order, done = np.empty(end - begin, np.int64), 0
        for firsts, stops in itertools.pairwise(edges):
            rows = ranges_of(firsts, stops - firsts)
            order[rows] = done + hashing.permutation(seed, len(rows), done)
            done += len(rows)
        return order

    def _window(self, segments: list[_Segment], steps: range, origin: int) -> Window:
        own_rows = functools.partial(self.mix.own_portions, steps, sources=self.source)
        # A block can be in several passes, and is read once.
        blocks = np.concatenate([segment.rows.blocks for segment in segments])
        records = np.concatenate([segment.rows.block_records for segment in segments])
        offsets = starts_of(np.array([segment.rows.block_records.sum() for segment in segments]))
        order = np.concatenate([segment.order + offset for segment, offset in zip(segments, offsets, strict=True)])
        starts = self.mix.rows_before(self.source, np.arange(steps.start, steps.stop + 1)) - segments[0].begin
        ids, first, block = np.unique(blocks, return_index=True, return_inverse=True)
        order = Window(blocks, records, order, starts, 0).renumbered(starts_of(records[first])[block])
        return _PortionWindow(ids, records[first], order, starts, steps.start - origin, own_rows)
