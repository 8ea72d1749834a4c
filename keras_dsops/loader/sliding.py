"""`Slide`: each stretch of a record's lists is a row.

The lengths in the index say how many rows each record has. The other plans treat those rows as records, and shuffle,
sample, share and mix them as usual. Only when a window is about to be read are its rows turned back into records, each
of which is then parsed once for all of its rows in the window.

Saved positions rely on these rows, so they never change.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_dsops.catalog.lists import Batching, RecordLists, check_cut_alike, is_countable, least_limit
from keras_dsops.catalog.shards import Shard
from keras_dsops.messages import check_int
from keras_dsops.options import MAX_WIDTH
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.stretches import Sliding
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import picture_in


@dataclasses.dataclass(frozen=True)
class Slide(Batching):
    """For `batching`: each stretch of a record's lists is a row, and rows are shuffled across records.

    Any other list that is as long as `by` is cut with it. All other features are repeated in each row of their record.
    A record that is shorter than `length` is one padded row.

    >>> steps = parsed_tfrecords(files, inputs="state", label="action", batching=Slide("state", 4))

    Args:
        by: The name of a list, or several whose lengths agree in each record.
        length: The values in a stretch.
        stride: How far apart the stretches of a record start.
        per_record: Take only this many stretches of each record. They are drawn anew each epoch in training, and are
            evenly spaced outside it.
    """

    length: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    per_record: int | None = None
    cuts_records = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("length", "stride", *["per_record"] * (self.per_record is not None)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1, MAX_WIDTH))

    def measured(self, lists: RecordLists) -> list[Feature]:
        return [*lists.named, *self._other_lists(lists)]

    def _other_lists(self, lists: RecordLists) -> list[Feature]:
        classes = [each.inner for each in lists.singles if isinstance(each.spec, ClassLabel)]
        return [each for each in (*lists.all[len(lists.named) :], *classes) if is_countable(each)]

    def with_companions(self, lists: RecordLists, shards: Sequence[Shard]) -> "Slide":
        """A list that agrees in most records is meant to in all, so `fitting` refuses the others."""
        lengths = lists.lengths(lists.named[0], shards)
        alike = [
            each.name for each in self._other_lists(lists) if np.mean(lists.lengths(each, shards) == lengths) > 0.5
        ]
        if one_hot := [each.name for each in lists.singles if each.name in alike]:
            raise ValueError(
                f"{one_hot[0]!r} has a class for each step, which `one_hot` would join into one vector for the whole "
                "record. Leave out `one_hot`, and use a sparse loss or `label_transform`."
            )
        return dataclasses.replace(self, by=[*(each.name for each in lists.named), *alike])

    def fitting(self, lists: RecordLists, shards: Sequence[Shard]) -> Sequence[Shard]:
        check_cut_alike(lists.named)
        first, *others = lists.named
        for other in others:
            advice = f"`Slide` cuts them together; if {other.name!r} does not belong, leave it out of `inputs`"
            shards = lists.without_disagreement(first, other, advice, shards)
        return shards

    def planned(self, lists: RecordLists, shards: Sequence[Shard], plan: EpochPlan) -> EpochPlan:
        names, limit = tuple(each.name for each in lists.named), least_limit(lists.named)
        lengths = lists.lengths(lists.named[0], shards, limit)
        sliding = Sliding(names, limit, self.length, self.stride, self.per_record, plan.blocks, lengths)
        # A window is parsed whole. Twice as many are in memory parsed, on their way, as there are unparsed.
        stored, value_bytes = int(plan.blocks.size.sum()), sum(f.step_bytes for f in lists.named if not picture_in(f))
        parsed = max(int(lengths.sum(dtype=np.int64)) * value_bytes, stored)
        changes: dict[str, Any] = {
            "window_bytes": max(plan.window_bytes * stored // (stored + 2 * parsed), 1),
            "sample": plan.sample and plan.sample.of_rows(sliding.rows_in(lengths)),
        }
        return dataclasses.replace(plan, blocks=sliding.row_blocks(), sliding=sliding, **changes)
