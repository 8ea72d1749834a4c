"""The `fit`, `evaluate` or `predict` that is running. Keras has no hook for this, so it is read from the call stack."""

import contextlib
import dataclasses
import inspect
import sys
import threading
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.ops import internals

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
