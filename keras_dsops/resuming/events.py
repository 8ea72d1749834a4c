"""Code that runs after all the callbacks of a `fit`, wherever its own callback stands in the list."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_dsops import internals

_ADDED_BY_KERAS = (keras.callbacks.History, keras.callbacks.ProgbarLogger)


class Events:
    """Make one in `on_train_begin` of `owner`. `callbacks` are all those of the `fit`, in the order of their calls."""

    def __init__(self, owner: keras.callbacks.Callback) -> None:
        self._list = internals.running_callback_list()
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
                if may_raise is not None and internals.callback_that_raised(error) is may_raise:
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
            if internals.listens_to(callback, event) and not isinstance(callback, _ADDED_BY_KERAS):
                return None if isinstance(callback, tuple(internals.STATE_OF_CALLBACKS)) else callback
        return None


def _flatten(callback: keras.callbacks.Callback) -> Iterator[keras.callbacks.Callback]:
    if isinstance(callback, keras.callbacks.CallbackList):
        for each in callback.callbacks:
            yield from _flatten(each)
    else:
        yield callback
