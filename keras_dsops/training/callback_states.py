"""What Keras's own stateful callbacks remember, taken out for a checkpoint and put back."""

import copy
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_dsops.internals.fit import STATE_OF_CALLBACKS, settle_direction
from keras_dsops.messages import listing, warn
from keras_dsops.training.checkpoints import Checkpoint


class CallbackStates:
    """Make one after every callback's `on_train_begin`, in which they reset themselves."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        for callback in callbacks:
            if _kind_of(callback):
                self._callbacks[self._unused_name(callback)] = callback
        self._at_start = {name: _plain_attributes(callback) for name, callback in self._callbacks.items()}

    def _unused_name(self, callback: keras.callbacks.Callback) -> str:
        """As in "EarlyStopping(val_loss)". Other callbacks may come and go between runs, so its place is no name."""
        name = _kind_of(callback).__name__ + (f"({callback.monitor})" if hasattr(callback, "monitor") else "")
        earlier = sum(other.startswith(name) for other in self._callbacks)
        return f"{name} {earlier + 1}" if earlier else name

    def state(self) -> dict[str, Any]:
        return {
            name: {
                "attributes": self._attributes_to_save(name, callback),
                "knows_direction": getattr(callback, "monitor_op", None) is not None,
                "patience": _plain(getattr(callback, "patience", None)),
            }
            for name, callback in self._callbacks.items()
        }

    def _attributes_to_save(self, name: str, callback: keras.callbacks.Callback) -> dict[str, Any]:
        """Keras's own, and any that a subclass has changed. Arguments stay as the script gives them."""
        at_start = self._at_start[name]
        changed = {
            key: value
            for key, value in _plain_attributes(callback).items()
            if key not in at_start or value != at_start[key]
        }
        changed.pop("min_delta", None)  # Its sign follows from the direction.
        changed.pop("best_weights", None)  # It is among the arrays.
        own = STATE_OF_CALLBACKS[_kind_of(callback)]
        return changed | {key: _plain(getattr(callback, key)) for key in own if hasattr(callback, key)}

    def values(self) -> dict[str, list[np.ndarray]]:
        return {
            _group_of(number): [np.asarray(weight) for weight in callback.best_weights]
            for number, callback in enumerate(self._callbacks.values())
            if getattr(callback, "best_weights", None) is not None
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        for number, (name, saved) in enumerate(_saved_in(checkpoint).items()):
            if (callback := self._callbacks.get(name)) is None:
                continue
            for key, value in saved["attributes"].items():
                setattr(callback, key, copy.copy(value))
            if saved["knows_direction"]:
                settle_direction(callback)
            if _group_of(number) in checkpoint.values:
                callback.best_weights = checkpoint.values[_group_of(number)]
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.patience > saved["patience"]:
                callback.stopped_epoch = 0  # With more patience it would not have stopped.

    def warn_of_missing(self, checkpoint: Checkpoint) -> None:
        if missing := [name for name in self._callbacks if name not in _saved_in(checkpoint)]:
            warn(
                f"{checkpoint.path!r} holds no state for {listing(missing)}: it was saved without that callback, or by "
                "keras_dsops 0.1.0. The callback starts afresh, and its state is saved from now on."
            )

    @property
    def have_stopped_early(self) -> bool:
        return any(
            isinstance(callback, keras.callbacks.EarlyStopping) and callback.stopped_epoch > 0
            for callback in self._callbacks.values()
        )


def _kind_of(callback: keras.callbacks.Callback) -> Any:
    return next((kind for kind in STATE_OF_CALLBACKS if isinstance(callback, kind)), None)


def _saved_in(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.state.get("callbacks", {})  # Version 1 has none.


def _group_of(number: int) -> str:
    return f"best_weights_of_{number}"


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.bool_ | np.integer | np.floating)


def _plain_attributes(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Copies of the attributes that are numbers, text or lists of them."""
    return {
        key: _plain(value)
        for key, value in vars(callback).items()
        if _is_scalar(value) or (type(value) is list and all(map(_is_scalar, value)))
    }


def _plain(value: Any) -> Any:
    """In Python's own types, for JSON. A metric that a callback logged may be a NumPy value or a tensor."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else float(value)
