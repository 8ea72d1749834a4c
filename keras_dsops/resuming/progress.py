"""How far a `fit` has come, in Keras's epochs and in the dataset's.

The two differ. With `steps_per_epoch`, Keras keeps one iterator over several of its epochs, and with `repeat`, one
iterator makes several passes. Take a dataset of 6 batches, repeated, with `steps_per_epoch=4`. After 9 steps, Keras
is at step 1 of its epoch 2, its iterator has given 9 batches, and the next is step 3 of the dataset's epoch 1.
"""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Progress:
    """Plain arithmetic. Prefetching runs ahead of training, so the dataset itself cannot say where training is."""

    data_epoch: int  # The dataset's epoch, and the step in it, of the next batch.
    data_step: int
    following_epoch: int  # Of the pass after that: `data_epoch + 1`, unless validation has taken epochs between.
    epoch: int = 0  # Keras's epoch, and the steps of it that are done.
    step: int = 0
    seen: int = 0  # The steps that Keras has run on its present iterator.

    @classmethod
    def from_saved(cls, fit: dict[str, Any], position: dict[str, Any]) -> "Progress":
        following_epoch = fit.get("following_epoch", position["epoch"] + 1)  # Version 1 has none.
        return cls(position["epoch"], position["step"], following_epoch, fit["epoch"], fit["step"], fit["seen"])

    def to_saved(self) -> dict[str, Any]:
        """All that the position does not say."""
        return {"epoch": self.epoch, "step": self.step, "seen": self.seen, "following_epoch": self.following_epoch}

    @property
    def next_unread_epoch(self) -> int:
        return self.following_epoch if self.data_step else self.data_epoch

    def advance_to(self, step: int, length: int | None) -> None:
        """Keras has run its epoch up to `step`, on an iterator of `length` batches."""
        steps = step - self.step
        # With `steps_per_execution`, Keras counts a whole execution even if the data ran out within it.
        self.data_step += steps if length is None else min(steps, length - self.seen)
        self.step, self.seen = step, self.seen + steps

    def carry(self, steps_per_pass: int | None, repeats: bool) -> None:
        """Turns whole passes into epochs. A streamed pass has no length until the reader has reached its end."""
        if not steps_per_pass:
            return
        while repeats and self.data_step >= steps_per_pass:
            self.data_step -= steps_per_pass
            self._move_to_following_epoch()
        self.data_step = min(self.data_step, steps_per_pass)

    def end_epoch(self, keeps_iterator: bool) -> None:
        self.epoch, self.step = self.epoch + 1, 0
        if not keeps_iterator:
            if self.data_step:  # A new iterator drops what is left of the pass.
                self._move_to_following_epoch()
            self.data_step = self.seen = 0

    def give_away(self, epochs: int) -> int:
        """Sets the next unread epochs aside for validation on the training dataset. Returns the first."""
        first = self.next_unread_epoch
        self.following_epoch += epochs
        if not self.data_step:
            self.data_epoch += epochs
        return first

    def _move_to_following_epoch(self) -> None:
        self.data_epoch, self.following_epoch = self.following_epoch, self.following_epoch + 1
