"""Ticks the batches that a service sends off the plan."""

from collections.abc import Generator, Iterator

import tensorflow as tf

from keras_dsops.plan.window import Window

Batch = list[tf.Tensor]


class Ledger:
    """Lets each step out once: in order if asked, and otherwise with the short batch last.

    To restore the order it holds up to `capacity` early batches. It turns any more away, to be asked for again.
    """

    def __init__(self, windows: list[Window], in_order: bool, capacity: int) -> None:
        self._windows, self._in_order, self._capacity = windows, in_order, capacity
        self._missing = {step for window in windows for step in window.steps}
        self._held: dict[int, Batch] = {}
        self._next, self._last = windows[0].steps[0], windows[-1].steps[-1]
        self.received = 0

    def open_windows(self) -> list[Window]:
        return [window for window in self._windows if not self._missing.isdisjoint(window.steps)]

    def tick_off(self, batches: Iterator[Batch]) -> Generator[Batch, None, bool]:
        """Returns whether the batches ran out early."""
        turned_away = set()
        for *batch, number in batches:
            step = int(number)
            if step not in self._missing:
                continue
            if self._in_order and step != self._next and len(self._held) >= self._capacity:
                turned_away.add(step)
                continue
            self._missing.remove(step)
            self.received += 1
            self._held[step] = batch
            yield from self._release(step)
            if not self._missing or self._next in turned_away:
                return False
        return True

    def _release(self, step: int) -> Iterator[Batch]:
        if self._in_order:
            while self._next in self._held:
                self._next += 1
                yield self._held.pop(self._next - 1)
            return
        if step != self._last:
            yield self._held.pop(step)
        if not self._missing:
            yield self._held.pop(self._last)
