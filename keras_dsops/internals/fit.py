"""The `fit`, `evaluate` or `predict` that is running. Keras has no hook for this, so it is read from the call stack."""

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
_DATASET_ADAPTER = "keras.src.trainers.data_adapters.tf_dataset_adapter"


@dataclasses.dataclass(frozen=True)
class KerasCall:
    """A call of a model's method, as it is seen from some code that runs inside it.

    Attributes:
        method: `"fit"`, `"evaluate"` or `"predict"`.
        variables: The method's local variables.
        path: The functions from that code out to the method, each as `"module.function"`.
        setup: While Keras takes in a dataset, the arguments with which it is making the loop over it.
    """

    method: str
    variables: Mapping[str, Any]
    path: Sequence[str]
    setup: Mapping[str, Any]

    @property
    def model(self) -> Any:
        return self.variables.get("self")

    @property
    def loop(self) -> Any:
        """The object that hands out the method's steps, once there is one."""
        return self.variables.get("epoch_iterator")

    @property
    def dataset(self) -> Any:
        """What that loop reads, if it is a `tf.data.Dataset` or the result of `distribute`."""
        return None if self.loop is None else getattr(self.loop.data_adapter, "_dataset", None)

    @property
    def purpose(self) -> str:
        """What the dataset that is being taken in is for. `fit` takes in its validation data second."""
        return self.method if self.loop is None else "evaluate"

    @property
    def steps_per_epoch(self) -> int | None:
        """The batches that an epoch will take from that dataset, if the user gave a number."""
        loop = self.setup["self"]
        return loop.steps_per_epoch and -(-loop.steps_per_epoch // loop.steps_per_execution) * loop.steps_per_execution

    def read_instead(self, dataset: Any) -> None:
        self.setup["self"].data_adapter._dataset = dataset

    def comes_through(self, prefix: str) -> bool:
        return any(function.startswith(prefix) for function in self.path)


def running_call(
    methods: Sequence[str] = ("fit", "evaluate", "predict"), start: FrameType | None = None
) -> KerasCall | None:
    """The nearest call of one of the methods that this code, or the code at `start`, is inside."""
    caller = start or inspect.currentframe()
    path: list[str] = []
    setup: Mapping[str, Any] = {}
    while caller:
        module, function = caller.f_globals.get("__name__", ""), caller.f_code.co_name
        if module.startswith("keras.src.backend.") and function in methods:
            return KerasCall(function, caller.f_locals, path, setup)
        if (module, function) == ("keras.src.trainers.epoch_iterator", "__init__"):
            setup = caller.f_locals
        path.append(f"{module}.{function}")
        caller = caller.f_back
    return None


def model_that_asks() -> Any:
    """The model, if Keras itself called into this package to set up or open its input; else `None`."""
    if (call := running_call()) is None:
        return None
    callers = (name for name in call.path if not name.startswith(("keras_dsops.", "tensorflow.python.autograph.")))
    return call.model if next(callers, "").startswith("keras.src.trainers.") else None


def keras_call() -> KerasCall | None:
    """The call, if Keras is taking in a dataset. That is the one moment at which both model and data are known."""
    call = running_call()
    return call if call and call.setup and model_that_asks() is not None else None


def training_data_if_in_callback() -> Any:
    """What the nearest `fit` trains on, if this code runs in one of its callbacks; else `None`."""
    call = running_call(["fit"])
    return call.dataset if call and call.comes_through(f"{keras.callbacks.CallbackList.__module__}.") else None


def data_of_main_thread() -> Any:
    """What Keras is reading there, if anything."""
    call = running_call(start=sys._current_frames().get(threading.main_thread().ident or 0))
    return call and call.dataset


def is_keras_sharding() -> bool:
    """Whether Keras is cutting a dataset up for the processes of a `keras.distribution`."""
    call = running_call()
    return call is not None and call.comes_through(f"{_DATASET_ADAPTER}._distribute_dataset")


def applies_class_weights(map_func: object) -> bool:
    """Whether this is the function that `fit` maps a dataset with if it has a `class_weight`."""
    return getattr(map_func, "__module__", None) == _DATASET_ADAPTER


def calls_are_visible() -> bool:
    """Tries `keras_call` on the installed Keras, with a `predict` that is broken off before it reads anything."""
    found = []

    class Probe(internals.VariantDataset):
        def cardinality(self) -> tf.Tensor:
            call = keras_call()
            found.append(call and hasattr(call.setup["self"].data_adapter, "_dataset"))
            raise InterruptedError

    batches = tf.data.Dataset.range(1).batch(1)
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)  # Keras would refuse to share this dataset among processes.
    try:
        with contextlib.suppress(Exception):
            keras.Model(name="probe").predict(Probe(tf.data.experimental.to_variant(batches), batches.element_spec))
    finally:
        keras.distribution.set_distribution(distribution)
    return any(found)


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


def running_callback_list() -> keras.callbacks.CallbackList:
    """The callbacks of the `fit` that is running."""
    call = running_call(["fit"])
    assert call
    return call.variables["callbacks"]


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
        if (call := running_call(["fit"])) is None or call.loop is None:
            raise RuntimeError("This callback works only in Keras's own `model.fit`.")
        fit, loop = call.variables, call.loop
        self._reference = weakref.ref(loop)  # It holds an iterator, whose threads should end with `fit`.
        self.arguments = {"steps_per_epoch": loop.steps_per_epoch, "steps_per_execution": loop.steps_per_execution}
        self.dataset: Any = call.dataset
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
        call = running_call(["fit"])
        return call is not None and self._loop is not None and call.loop is self._loop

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
