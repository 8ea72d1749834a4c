"""Code that runs after all the callbacks of a `fit`, wherever its own callback stands in the list.

MERGED: When the next checkpoint within an epoch is due.

MERGED: Holds SIGTERM back until a checkpoint is saved.
"""

import contextlib
import datetime
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_dsops.internals.fit import STATE_OF_CALLBACKS, callback_that_raised, listens_to, running_callback_list
from keras_dsops.messages import check_int

_ADDED_BY_KERAS = (keras.callbacks.History, keras.callbacks.ProgbarLogger)


class Events:
    """Make one in `on_train_begin` of `owner`. `callbacks` are all those of the `fit`, in the order of their calls."""

    def __init__(self, owner: keras.callbacks.Callback) -> None:
        self._list = running_callback_list()
        self.callbacks = list(_flatten(self._list))
        self._after_owner = self.callbacks[self.callbacks.index(owner) + 1 :] if owner in self.callbacks else []
        self._hooks: dict[str, Callable[..., None]] = {}
        self._undo = contextlib.ExitStack()

    def after_train_begin(self, hook: Callable[[], None]) -> None:
        """That event is under way, so only a callback at the end of the list can still hear it."""
        self._hooks["on_train_begin"] = hook
        last = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: self._call("on_train_begin"))
        self._list.callbacks.append(last)
        self._undo.callback(self._list.callbacks.remove, last)

    def after(self, event: str, hook: Callable[..., None], despite_last_error: bool = False) -> None:
        """Calls `hook` with the event's step or epoch, if it has one, once every callback has heard the event.

        With `despite_last_error` it is also called if the last callback to listen raises, as all the others have
        done their part by then. That is so only for a callback after the owner, and of which no state is saved.
        """
        tell_callbacks = getattr(self._list, event)
        may_raise = self._last_listener(event) if despite_last_error else None
        self._hooks[event] = hook

        def tell_all(*arguments: Any, **keywords: Any) -> None:
            try:
                tell_callbacks(*arguments, **keywords)
            except BaseException as error:
                if may_raise is not None and callback_that_raised(error) is may_raise:
                    self._call(event, *arguments[:1])
                raise
            self._call(event, *arguments[:1])

        setattr(self._list, event, tell_all)
        self._undo.callback(self._remove_wrapper, event, tell_all)

    def close(self) -> None:
        """Ends the hooks, because a user's own `CallbackList` may serve another `fit`."""
        self._hooks.clear()
        self._undo.close()

    def _remove_wrapper(self, event: str, wrapper: Callable[..., None]) -> None:
        if vars(self._list).get(event) is wrapper:  # Another `Resume` may have wrapped it in turn.
            delattr(self._list, event)

    def _call(self, event: str, *arguments: Any) -> None:
        if event in self._hooks:
            self._hooks[event](*arguments)

    def _last_listener(self, event: str) -> keras.callbacks.Callback | None:
        for callback in reversed(self._after_owner):
            if listens_to(callback, event) and not isinstance(callback, _ADDED_BY_KERAS):
                return None if isinstance(callback, tuple(STATE_OF_CALLBACKS)) else callback
        return None


def _flatten(callback: keras.callbacks.Callback) -> Iterator[keras.callbacks.Callback]:
    if isinstance(callback, keras.callbacks.CallbackList):
        for each in callback.callbacks:
            yield from _flatten(each)
    else:
        yield callback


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
