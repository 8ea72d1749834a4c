"""The private parts of Keras that are used.

MERGED: The private parts of Keras's callbacks that are used.

MERGED: What Keras is about to do with a dataset. Keras has no hook for this, so it is read from the call stack.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.ops import internals
from keras_dsops.ops.internals import is_default_strategy, spec_of_one_replica

Steps = Iterator[tuple[int, int, Any]]


def replace_first_build(model: Any, build: Callable[[Any], None]) -> None:
    """Has `build(element_spec)` called where Keras would read a batch and average it over the replicas."""
    stock = model._maybe_symbolic_build

    def from_specs(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or is_default_strategy(model.distribute_strategy):
            stock(iterator, data_batch)
        elif any(model._get_unbuilt_components()):
            build(spec_of_one_replica(iterator.data_adapter.get_tf_dataset().element_spec))

    model._maybe_symbolic_build = from_specs


def pass_inputs_unconverted(layer: Any) -> None:
    """Keras would convert a layer's input to the backend's tensors, which JAX and torch cannot do for strings."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def _keras_locals(
    calls: Sequence[str] = ("fit", "evaluate", "predict"), frame: FrameType | None = None
) -> Mapping[str, Any]:
    """The variables of the `fit`, `evaluate` or `predict` call that this one, or `frame`, is inside."""
    frame = frame or inspect.currentframe()
    while frame:
        in_trainer = frame.f_globals.get("__name__", "").startswith("keras.src.backend.")
        if in_trainer and frame.f_code.co_name in calls:
            return frame.f_locals
        frame = frame.f_back
    return {}


def model_that_asks() -> Any:
    """The model, if Keras called our caller directly to set up its input; else `None`.

    Keras has no hook for this, and it is the one moment at which both the model and the data are known.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("keras_dsops.", "tensorflow.python.autograph.")):
        frame = frame.f_back
    is_keras = frame and frame.f_globals.get("__name__", "").startswith("keras.src.trainers.")
    return _keras_locals().get("self") if is_keras else None


def training_data_if_in_callback() -> Any:
    """What the nearest `fit` trains on, if this call comes from one of its callbacks; else `None`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module == keras.callbacks.CallbackList.__module__:
            loop = _keras_locals(["fit"]).get("epoch_iterator")
            return None if loop is None else _dataset_of(loop)
        if module.startswith("keras.src.backend.") and frame.f_code.co_name == "fit":
            break
    return None


def data_of_main_thread() -> Any:
    """What Keras is reading there, if anything."""
    loop = _keras_locals(frame=sys._current_frames().get(threading.main_thread().ident or 0)).get("epoch_iterator")
    return None if loop is None else _dataset_of(loop)


def _dataset_of(loop: Any) -> Any:
    return getattr(loop.data_adapter, "_dataset", None)


def running_callback_list() -> keras.callbacks.CallbackList:
    """The callbacks of the `fit` that is running."""
    return _keras_locals(["fit"])["callbacks"]


def _call_in_step(callbacks: keras.callbacks.CallbackList) -> None:
    """On JAX and torch, Keras may report a step from another thread, while later steps already run."""
    callbacks._async_train = False
    for each in callbacks.callbacks:
        if isinstance(each, keras.callbacks.CallbackList):
            _call_in_step(each)


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


class EpochLoop:
    """The object that hands out the steps of the `fit` that is running, which Keras does not show to callbacks.

    From the moment that one is made, the callbacks of that `fit` are called between its steps.
    """

    def __init__(self) -> None:
        fit = _keras_locals(["fit"])
        if (loop := fit.get("epoch_iterator")) is None:
            raise RuntimeError("This callback works only in Keras's own `model.fit`.")
        self._reference = weakref.ref(loop)  # It holds an iterator, whose threads should end with `fit`.
        self.arguments = {"steps_per_epoch": loop.steps_per_epoch, "steps_per_execution": loop.steps_per_execution}
        self.dataset: Any = _dataset_of(loop)
        self.epochs: int = fit["epochs"]
        # Keras makes an adapter for the validation data only when it first validates.
        self.validation_data: Any = None if fit["validation_data"] is None else fit["val_x"]
        self.validation_steps: int | None = fit["validation_steps"]
        _call_in_step(fit["callbacks"])

    @property
    def _loop(self) -> Any:
        return self._reference()

    @property
    def length(self) -> int | None:
        """The number of batches in what `fit` was given, if that is known."""
        return self._loop.data_adapter.num_batches

    @property
    def keeps_iterator(self) -> bool:
        """After an epoch: whether the next carries on where it stopped."""
        loop = self._loop
        return bool(loop.steps_per_epoch and loop._current_iterator is not None and loop._steps_seen)

    @property
    def reads_ahead(self) -> bool:
        """Whether Keras itself asks for batches before their step."""
        if keras.backend.backend() == "jax":
            return self._loop.steps_per_execution > 1 or sys.modules["jax"].default_backend() != "cpu"
        return keras.backend.backend() == "tensorflow" and not is_default_strategy(self._loop._distribute_strategy)

    def memory(self) -> dict[str, Any]:
        """What Keras carries from one epoch to the next: the length that it found, and whether an iterator is open."""
        return {"length": self._loop._num_batches, "has_iterator": self._loop._current_iterator is not None}

    def is_running(self) -> bool:
        return self._loop is not None and _keras_locals(["fit"]).get("epoch_iterator") is self._loop

    def wrap_next_epoch(self, wrapper: Callable[[Callable[[], Steps]], Steps], innermost: bool = False) -> None:
        """`wrapper` gets the function that starts the epoch's steps. A step is (first, last, iterator)."""
        loop = self._loop
        wrappers = vars(loop).setdefault("_keras_dsops_wrappers", [])
        wrappers.insert(0 if innermost else len(wrappers), wrapper)

        def once() -> Steps:
            del loop._enumerate_iterator, loop._keras_dsops_wrappers
            steps = loop._enumerate_iterator
            for each in wrappers:
                steps = functools.partial(each, steps)
            return steps()

        loop._enumerate_iterator = once

    def resume(
        self, seen_before: int, step: int, then: Callable[[], None], memory: Mapping[str, Any] | None = None
    ) -> None:
        """Starts the next epoch at `step`, with no batch read.

        Args:
            seen_before: The batches that earlier epochs took from the present iterator.
            step: The steps of this epoch that are done.
            then: Called once any iterator that the interrupted run had open is open again.
            memory: What `memory()` gave in the interrupted run.
        """

        def skipping(steps: Callable[[], Steps]) -> Steps:
            loop = self._loop
            if memory and loop._num_batches is None:
                loop._num_batches = memory["length"]
            if loop.steps_per_epoch and (not memory or memory["has_iterator"]):
                loop._current_iterator, loop._steps_seen = iter(loop._get_iterator()), seen_before
            remaining = steps()
            collections.deque(itertools.islice(remaining, step // loop.steps_per_execution), 0)
            then()
            return remaining

        self.wrap_next_epoch(skipping, innermost=True)

    def ran_out(self) -> None:
        """Has Keras do what it does when a step finds no batch."""
        with self._loop.catch_stop_iteration():
            raise StopIteration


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


@dataclasses.dataclass(frozen=True)
class KerasCall:
    """Keras is setting up its input.

    Attributes:
        model: The model that will read it.
        purpose: `"fit"`, `"evaluate"` (also for the validation data of `fit`) or `"predict"`.
        steps_per_epoch: The batches that an epoch will take, if the user gave a number.
        adapter: The object of Keras's that holds the dataset.
    """

    model: Any
    purpose: str
    steps_per_epoch: int | None
    adapter: Any

    def read_instead(self, dataset: Any) -> None:
        self.adapter._dataset = dataset


def keras_call() -> KerasCall | None:
    """The request, if our caller is being asked for its length by Keras, for the first time in a call."""
    model = model_that_asks()
    setup, call = frame_of("keras.src.trainers.epoch_iterator", "__init__"), frame_of(*_TRAINER_CALLS)
    if model is None or setup is None or call is None:
        return None
    loop = setup.f_locals["self"]
    # `fit` sets up its training data first.
    is_validation = "epoch_iterator" in call.f_locals
    steps = loop.steps_per_epoch and -(-loop.steps_per_epoch // loop.steps_per_execution) * loop.steps_per_execution
    return KerasCall(model, "evaluate" if is_validation else call.f_code.co_name, steps, loop.data_adapter)


_TRAINER_CALLS = ("keras.src.backend.", "fit", "evaluate", "predict")


def frame_of(module: str, *functions: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name in functions and frame.f_globals.get("__name__", "").startswith(module)):
        frame = frame.f_back
    return frame


def is_keras_sharding() -> bool:
    """Whether Keras is cutting a dataset up for the processes of a `keras.distribution`."""
    return frame_of("keras.src.trainers.data_adapters", "_distribute_dataset") is not None


def applies_class_weights(map_func: object) -> bool:
    """Whether this is the function that `fit` maps a dataset with if it has a `class_weight`."""
    return getattr(map_func, "__module__", None) == "keras.src.trainers.data_adapters.tf_dataset_adapter"


def calls_are_visible() -> bool:
    """Tries `keras_call` on the installed Keras, with a `predict` that is broken off before it reads anything."""
    requests = []

    class Probe(internals.VariantDataset):
        def cardinality(self) -> tf.Tensor:
            requests.append(keras_call())
            raise InterruptedError

    batches = tf.data.Dataset.range(1).batch(1)
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)  # Keras would refuse to share this dataset among processes.
    try:
        with contextlib.suppress(Exception):
            keras.Model(name="probe").predict(Probe(tf.data.experimental.to_variant(batches), batches.element_spec))
    finally:
        keras.distribution.set_distribution(distribution)
    return any(request and hasattr(request.adapter, "_dataset") for request in requests)
