"""How Keras builds a model and reads its batches on the TensorFlow backend."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.fit import KerasCall
from keras_dsops.internals.private import replace
from keras_dsops.ops.internals import is_default_strategy, spec_of_one_replica


def replace_first_build(model: Any, build: Callable[[Any], None]) -> None:
    """Has `build(element_spec)` called where Keras would read a batch and average it over the replicas."""
    stock = model._maybe_symbolic_build

    def from_specs(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or is_default_strategy(model.distribute_strategy):
            stock(iterator, data_batch)
        elif not all(part is None or part.built for part in _parts_to_build(model)):
            build(spec_of_one_replica(iterator.data_adapter.get_tf_dataset().element_spec))

    replace(model, _maybe_symbolic_build=from_specs)


def _parts_to_build(model: Any) -> list[Any]:
    return [*model._flatten_layers(), model._compile_metrics, model._compile_loss, model.optimizer]


def read_between_steps(call: KerasCall, dataset: tf.data.Dataset) -> None:
    """Before 3.16, a step on TensorFlow reads in its graph. There batches are not counted, and errors are buried."""

    def batches() -> Iterator[Any]:
        yield from dataset
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")  # Keras would miss a `StopIteration`.

    is_one_device = keras.backend.backend() == "tensorflow" and is_default_strategy(call.model.distribute_strategy)
    if is_one_device and call.model.steps_per_execution == 1:
        replace(call.setup["self"], _get_iterator=batches)
