"""How what Keras reads is made from a `RecordDataset`."""

import dataclasses
from typing import Any

from keras_dsops import internals
from keras_dsops.distribution.replicas import DistributedDataset
from keras_dsops.pipeline.cursor import Cursor
from keras_dsops.pipeline.dataset import RecordDataset, parts_of
from keras_dsops.pipeline.recipe import Recipe

_READING_AHEAD = {"prefetch", "parallelmap", "distribute"}


@dataclasses.dataclass(frozen=True)
class Feed:
    """For `distribute(train.map(f), strategy).repeat()`, `dataset` is `train` and `steps` ("map", "repeat",
    "distribute"): `distribute` deals batches out last. `steps` is `None` if one does not pass batches on one for one.
    """

    dataset: RecordDataset
    steps: tuple[str, ...] | None

    @property
    def recipe(self) -> Recipe:
        return parts_of(self.dataset)[0]

    @property
    def cursor(self) -> Cursor:
        return parts_of(self.dataset)[1]

    @property
    def repeats(self) -> bool:
        return "repeat" in (self.steps or ())

    def steps_from(self, step: str) -> tuple[str, ...]:
        """The first such step and all after it."""
        return self.steps[self.steps.index(step) :] if self.steps and step in self.steps else ()

    def begins_passes_early(self, keras_reads_ahead: bool) -> bool:
        """Whether the next pass may begin, at no fixed moment, while the last batches of one still wait in a buffer."""
        return self.repeats and (keras_reads_ahead or not _READING_AHEAD.isdisjoint(self.steps_from("repeat")))


def feeds_of(given: Any) -> list[Feed]:
    """A feed for each `RecordDataset` in what Keras reads, which may be any kind of input."""
    last_steps: tuple[str, ...] = ()
    if isinstance(given, DistributedDataset):
        given, last_steps = given.origin, (*given.later_steps, "distribute")
    feeds = []
    for dataset in internals.upstream(given):
        if isinstance(dataset, RecordDataset):
            steps = internals.batchwise_steps(given, dataset)
            feeds.append(Feed(dataset, None if steps is None else (*reversed(steps), *last_steps)))
    return feeds


def training_feed(given: Any, cursor: Cursor) -> Feed:
    """The feed of the dataset with this cursor, if each of Keras's steps can be matched to one of its batches."""
    feed = next((feed for feed in feeds_of(given) if feed.cursor is cursor), None)
    if feed is None or feed.steps is None:
        raise ValueError(
            "`fit` must get the dataset that `Resume` was given, changed by nothing but `distribute`, `map`, "
            "`prefetch`, `repeat` and `take`. Otherwise steps cannot be matched to records."
        )
    if "repeat" in feed.steps_from("take"):
        raise ValueError("`Resume` cannot follow `take` and then `repeat`. Use `steps_per_epoch` in place of `take`.")
    return feed
