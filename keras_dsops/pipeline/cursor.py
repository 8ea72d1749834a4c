"""Which epoch the next pass over a dataset is, and where in it that pass starts."""

import dataclasses
import threading

import numpy as np

from keras_dsops.plan import hashing


@dataclasses.dataclass
class Pass:
    """Where a pass began. `delivered` is known only if its iterator counts."""

    epoch: int
    step: int
    delivered: int | None = None


class Cursor:
    """A pass takes its epoch when its first batch is asked for, because Keras opens iterators it never reads."""

    def __init__(self, seed: int, is_seeded: bool) -> None:
        self._lock = threading.Lock()
        self._forks: list[Cursor] = []
        self.seed, self.is_seeded = seed, is_seeded
        self.epoch = self.step = 0
        self.current: Pass | None = None

    def begin_pass(self) -> tuple[np.int64, np.int64]:
        """The key from which the epoch's order follows, and the first step."""
        with self._lock:
            key, step = hashing.derive(self.seed, self.epoch), self.step
            self.current, self.epoch, self.step = Pass(self.epoch, step), self.epoch + 1, 0
        return np.int64(key), np.int64(step)

    def seek(self, seed: int, epoch: int, step: int) -> None:
        with self._lock:
            self.seed, self.epoch, self.step = seed, epoch, step
            self.current = None
        for fork in self._forks:
            fork.seek(seed, epoch, step)

    @property
    def leader(self) -> "Cursor":
        """The cursor that training follows."""
        return self._forks[-1] if self._forks else self

    def fork(self) -> "Cursor":
        """A cursor that follows `seek` but counts its own passes, so one worker's peek cannot put it out of step."""
        self._forks.append(fork := Cursor(self.seed, self.is_seeded))
        fork.seek(self.seed, self.epoch, self.step)
        return fork
