"""Holds SIGTERM back until a checkpoint is saved."""

import signal
import threading
from collections.abc import Callable
from typing import Any


class Termination:
    def __init__(self) -> None:
        self.is_requested = False
        self._earlier_handler: Any = None

    def hold_back(self, while_true: Callable[[], bool]) -> None:
        """Python lets only the main thread handle signals, so in any other this does nothing."""
        self.is_requested, self._can_still_save = False, while_true
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def release(self, and_terminate: bool) -> None:
        """Puts the earlier handler back. With `and_terminate`, the signal then takes its usual course."""
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
        self.is_requested = False
        if and_terminate:
            signal.raise_signal(signal.SIGTERM)

    def _on_sigterm(self, number: int, frame: Any) -> None:
        self.is_requested = True
        if not self._can_still_save():  # An exception ended `fit`, and Keras tells callbacks nothing of that.
            self.release(and_terminate=True)
