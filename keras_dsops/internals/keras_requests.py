"""What Keras is about to do with a dataset. Keras has no hook for this, so it is read from the call stack."""

import contextlib
import dataclasses
import inspect
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from keras_dsops import internals


@dataclasses.dataclass(frozen=True)
class KerasRequest:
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


def keras_request() -> KerasRequest | None:
    """The request, if our caller is being asked for its length by Keras, for the first time in a call."""
    model = internals.model_that_asks()
    setup, call = frame_of("keras.src.trainers.epoch_iterator", "__init__"), frame_of(*_TRAINER_CALLS)
    if model is None or setup is None or call is None:
        return None
    loop = setup.f_locals["self"]
    # `fit` sets up its training data first.
    is_validation = "epoch_iterator" in call.f_locals
    steps = loop.steps_per_epoch and -(-loop.steps_per_epoch // loop.steps_per_execution) * loop.steps_per_execution
    return KerasRequest(model, "evaluate" if is_validation else call.f_code.co_name, steps, loop.data_adapter)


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


def requests_are_visible() -> bool:
    """Tries `keras_request` on the installed Keras, with a `predict` that is broken off before it reads anything."""
    requests = []

    class Probe(internals.VariantDataset):
        def cardinality(self) -> tf.Tensor:
            requests.append(keras_request())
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
