"""Holds the order of training and validation batches to what a checkpoint can say.

Whatever reads a dataset moves its cursor: Keras, to build a model, or a callback. So the cursor is aimed at the
right epoch just before Keras reads, and the order follows from `Progress` alone.
"""

import math
from typing import Any

from keras_dsops import internals
from keras_dsops.resuming.feeds import Feed, feeds_of
from keras_dsops.resuming.progress import Progress


class TrainingOrder:
    def __init__(self, feed: Feed, loop: internals.EpochLoop) -> None:
        self.feed, self._loop = feed, loop
        self._length = loop.length
        self.begins_passes_early = feed.begins_passes_early(loop.reads_ahead)
        first_epoch, _ = feed.cursor.leader.next_start()
        self.progress = Progress(data_epoch=first_epoch, data_step=0, following_epoch=first_epoch + 1)
        self._iterator_is_unread = True

    def state(self) -> dict[str, Any]:
        positions, progress = self.feed.positions, self.progress
        return {
            "position": positions.describe(progress.data_epoch, progress.data_step),
            "records_per_epoch": positions.counted_records,
            "fit": progress.to_saved() | {"arguments": self._loop.arguments, "memory": self._loop.memory()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.feed.positions.seek(state["position"])
        self.feed.positions.recall_count(state["records_per_epoch"])
        self.progress = Progress.from_saved(state["fit"], state["position"])
        has_gained_length = state["position"]["data"]["records"] is None and self.feed.traits.num_records
        if has_gained_length and self._length and self._loop.arguments["steps_per_epoch"]:
            self._leave_repetition()

    def _leave_repetition(self) -> None:
        """Streamed files of unknown length are repeated to fill any `steps_per_epoch`. Now they have a length."""
        steps, length = self._loop.arguments["steps_per_epoch"], self._length or 1
        if steps > length:
            raise ValueError(
                f"This run began on streamed files, which were repeated to fill `steps_per_epoch={steps}`. They now "
                f"have an index and {length} steps. Pass `index=False` to carry on as before."
            )
        self.progress.seen %= length

    def begin_epoch(self, epoch: int) -> None:
        self.progress.epoch = epoch
        if self._iterator_is_unread:
            self._aim()

    def correct(self) -> None:
        """Undoes what callbacks did to the cursor, unless a pass may have begun that training has yet to reach."""
        if not self.begins_passes_early:
            self._aim()

    def advance_to(self, step: int) -> None:
        self._iterator_is_unread = False
        self.progress.advance_to(step, self._length)
        self._carry()
        self.correct()

    @property
    def is_at_epoch_end(self) -> bool:
        steps_per_epoch = self._loop.arguments["steps_per_epoch"]
        length = self._length or (None if self.feed.repeats else self.feed.positions.known_steps)
        return self.progress.step >= (steps_per_epoch or math.inf) or self.progress.seen >= (length or math.inf)

    def end_epoch(self) -> None:
        keeps_iterator = self._loop.keeps_iterator
        self._carry()
        self.progress.end_epoch(keeps_iterator)
        self._iterator_is_unread |= not keeps_iterator
        self.correct()

    def end_fit(self) -> None:
        self.feed.cursor.aim(self.progress.next_unread_epoch)

    def _carry(self) -> None:
        self.progress.carry(self.feed.positions.known_steps, self.feed.repeats)

    def _aim(self) -> None:
        progress = self.progress
        if self._iterator_is_unread:
            self.feed.cursor.aim(progress.data_epoch, progress.data_step, progress.following_epoch)
        else:
            self.feed.cursor.aim(progress.next_unread_epoch)


class ValidationOrder:
    """The order decides which records a part of a shuffled dataset holds, and the last bits of any mean."""

    def __init__(self, training: TrainingOrder, loop: internals.EpochLoop) -> None:
        self._training, self._steps = training, loop.validation_steps
        feeds = feeds_of(loop.validation_data)
        self._shared = next((feed for feed in feeds if feed.cursor is training.feed.cursor), None)
        self._own = [feed for feed in feeds if feed.cursor is not training.feed.cursor]
        self._next_epochs = [feed.cursor.leader.next_start()[0] for feed in self._own]

    def state(self) -> list[dict[str, int]]:
        pairs = zip(self._own, self._next_epochs, strict=True)
        return [{"seed": feed.cursor.seed, "epoch": epoch} for feed, epoch in pairs]

    def restore(self, state: list[dict[str, int]]) -> None:
        """Validation data is free to change between runs, so nothing is checked."""
        for number, (feed, saved) in enumerate(zip(self._own, state, strict=False)):
            cursor = feed.cursor
            cursor.seek(cursor.seed if cursor.is_seeded else saved["seed"], saved["epoch"], 0)
            self._next_epochs[number] = saved["epoch"]

    def take_sides_of(self, position: dict[str, Any]) -> None:
        """Validation data from a call of its own must not hold records that the resumed run trains on."""
        for feed in self._own:
            feed.positions.take_sides_of(position)

    def begin_validation(self) -> None:
        for number, feed in enumerate(self._own):
            feed.cursor.aim(self._next_epochs[number])
            self._next_epochs[number] += self._passes_over(feed)
        if self._shared and not self._training.begins_passes_early:
            self._shared.cursor.aim(self._training.progress.give_away(self._passes_over(self._shared)))

    def _passes_over(self, feed: Feed) -> int:
        """The epochs that one validation uses up. Not `known_steps`: a rerun would not know it at the same time."""
        steps_per_pass = feed.traits.steps
        return math.ceil(self._steps / steps_per_pass) if feed.repeats and self._steps and steps_per_pass else 1
