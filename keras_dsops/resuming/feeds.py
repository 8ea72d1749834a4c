"""How what Keras reads is made from a `RecordDataset`."""

import dataclasses
from typing import Any

from keras_dsops import internals
from keras_dsops.dataset.access import positions_of, traits_of
from keras_dsops.dataset.record_dataset import RecordDataset
from keras_dsops.distribution.sized import SizedDataset
from keras_dsops.passes.cursor import Cursor
from keras_dsops.passes.positions import Positions
from keras_dsops.passes.traits import Traits

_READING_AHEAD = {"prefetch", "parallelmap", "distribute"}


@dataclasses.dataclass(frozen=True)
class Feed:
    """For `distribute(train.map(f), strategy).repeat()`, `dataset` is `train` and `stages` ("map", "repeat",
    "distribute"): `distribute` cuts batches up last. `stages` is `None` if one does not pass batches on one for one.
    """

    dataset: RecordDataset
    stages: tuple[str, ...] | None

    @property
    def traits(self) -> Traits:
        return traits_of(self.dataset)

    @property
    def positions(self) -> Positions:
        return positions_of(self.dataset)

    @property
    def cursor(self) -> Cursor:
        return self.positions.cursor

    @property
    def repeats(self) -> bool:
        return "repeat" in (self.stages or ())

    def stages_from(self, stage: str) -> tuple[str, ...]:
        """The first such stage and all after it."""
        return self.stages[self.stages.index(stage) :] if self.stages and stage in self.stages else ()

    def begins_passes_early(self, keras_reads_ahead: bool) -> bool:
        """Whether the next pass may begin, at no fixed moment, while the last batches of one still wait in a buffer."""
        return self.repeats and (keras_reads_ahead or not _READING_AHEAD.isdisjoint(self.stages_from("repeat")))


def feeds_of(given: Any) -> list[Feed]:
    """A feed for each `RecordDataset` in what Keras reads, which may be any kind of input."""
    last_stages: tuple[str, ...] = ()
    if isinstance(given, SizedDataset):
        given, last_stages = given.origin, (*given.later_stages, "distribute")
    feeds = []
    for dataset in internals.upstream(given):
        if isinstance(dataset, RecordDataset):
            stages = internals.batchwise_stages(given, dataset)
            feeds.append(Feed(dataset, None if stages is None else (*reversed(stages), *last_stages)))
    return feeds


def training_feed(given: Any, cursor: Cursor) -> Feed:
    """The feed of the dataset with this cursor, if each of Keras's steps can be matched to one of its batches."""
    feed = next((feed for feed in feeds_of(given) if feed.cursor is cursor), None)
    if feed is None or feed.stages is None:
        raise ValueError(
            "`fit` must get the dataset that `Resume` was given, changed by nothing but `distribute`, `map`, "
            "`prefetch`, `repeat` and `take`. Otherwise steps cannot be matched to records."
        )
    if "repeat" in feed.stages_from("take"):
        raise ValueError("`Resume` cannot follow `take` and then `repeat`. Use `steps_per_epoch` in place of `take`.")
    return feed
