"""When the next checkpoint within an epoch is due."""

import datetime
import math
import time

from keras_dsops.messages import check_int


class Schedule:
    def __init__(self, save_freq: int | datetime.timedelta | str) -> None:
        self._every_seconds = self._every_steps = math.inf
        if isinstance(save_freq, datetime.timedelta):
            self._every_seconds = save_freq.total_seconds()
        elif save_freq != "epoch":
            self._every_steps = check_int("save_freq", save_freq, 1)
        self.restart()

    def restart(self) -> None:
        self._steps, self._began = 0, time.monotonic()

    def count(self, steps: int) -> None:
        self._steps += steps

    @property
    def is_due(self) -> bool:
        return self._steps >= self._every_steps or time.monotonic() - self._began >= self._every_seconds
