"""The private parts of Keras's callbacks that are used."""

import traceback
from typing import Any

import keras

# The attributes in which each callback remembers something from one step or epoch to the next.
STATE_OF_CALLBACKS: dict[type, tuple[str, ...]] = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "wait", "stopped_epoch"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


def settle_direction(callback: keras.callbacks.Callback) -> None:
    """Has a callback decide if its metric should rise or fall, as it does at the end of its first epoch.

    Each such decision flips the sign of `min_delta`, so it must be made once only.
    """
    if callback.monitor_op is None:
        callback._set_monitor_op()


def listens_to(callback: keras.callbacks.Callback, event: str) -> bool:
    """Whether it overrides the method, such as "on_epoch_end"."""
    methods = (event, "on_batch_end") if event == "on_train_batch_end" else (event,)
    return not all(getattr(getattr(callback, method), "_is_default", False) for method in methods)


def callback_that_raised(error: BaseException) -> Any:
    """The callback that a `CallbackList` was calling when the error came; `None` if there was none."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == keras.callbacks.CallbackList.__module__:
            callback = frame.f_locals.get("callback")
            if callback is not None and not isinstance(callback, keras.callbacks.CallbackList):
                return callback
    return None
