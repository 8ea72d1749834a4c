"""What `fit`, `evaluate` and `predict` do with a dataset of either format: which form of it they read, if any.

A `dataset` here may also be made from one, by `distribute` or a method such as `map`. It has `_for(reader)`, `_specs`,
`_padded_lists()`, the `_record_dataset` that it is made from if any, and the `_methods` that were called on that.
"""

import sys
from typing import Any

import keras

from keras_dsops.datasets import keras_checks, labels, workers
from keras_dsops.datasets.base import cursors_in
from keras_dsops.datasets.padded_lists import PaddedList
from keras_dsops.datasets.views import Reader
from keras_dsops.internals.callbacks import callbacks_given_to
from keras_dsops.internals.fit import KerasCall, keras_calls
from keras_dsops.internals.keras_input import KerasInput
from keras_dsops.internals.models import has_own_steps
from keras_dsops.internals.steps import Reading
from keras_dsops.loader.description import Description

_KEEPING_ROWS = {"cache", "map", "prefetch", "with_options"}


def accept(call: KerasCall, given: Any) -> tuple[Any, list[PaddedList]]:
    """The form of it that this call is to read, once it has been checked, and the parts that may end in padding."""
    busy = [cursor for each in keras_calls() if each.method == "fit" for cursor in cursors_in(each.dataset)]
    dataset, lists = _checked_view(given, call.model, call.purpose, busy)
    if call.purpose == "fit":
        _before_training(call, dataset)
    return dataset, lists


def view_of(given: Any, model: keras.Model, purpose: str, busy: list[Any]) -> Any:
    """`given` may be any input of Keras. `busy` are the cursors of the data that is being trained on."""
    if not isinstance(given, KerasInput):
        return given
    needs_labels = purpose != "predict" and labels.needs_every_label(model)
    return given._for(Reader(purpose, needs_labels, tuple(busy)))  # type: ignore[attr-defined]


def _checked_view(given: Any, model: keras.Model, purpose: str, busy: list[Any]) -> tuple[Any, list[PaddedList]]:
    dataset = view_of(given, model, purpose, busy)
    lists = [] if purpose == "predict" else dataset._padded_lists()
    if (origin := dataset._record_dataset) is not None:
        if purpose != "predict":
            labels.check_labels(model, purpose, origin._description, dataset._specs, lists)
        keras_checks.check(model, purpose, origin._pipeline, dataset._specs)
    return dataset, lists


def _before_training(call: KerasCall, dataset: Any) -> None:
    if (origin := dataset._record_dataset) is not None:
        keras_checks.remember(call.model, origin._description, dataset._specs)
    if isinstance(call.validation_data, KerasInput):  # Otherwise its error would come only after an epoch.
        _checked_view(call.validation_data, call.model, "evaluate", cursors_in(dataset))
    callbacks = callbacks_given_to(call)
    for callback in callbacks:
        getattr(callback, "_before_other_callbacks", lambda _: None)(callbacks)


def must_repeat(length: int | None, steps: int | None) -> bool:
    """Keras carries one pass over several epochs, and cuts an epoch short where the pass ends: 10, 1, 10, 1 steps."""
    return bool(steps and (length is None or (steps < length and length % steps)))


def must_fill_batches(model: keras.Model, purpose: str, dataset: Any, reading: Reading) -> bool:
    """Whether the user asked for batches of one size, this reader's have another, and the model cannot take that.

    The rows that fill them are left out of the loss and the metrics, and `reading` cuts them from the predictions.
    """
    description: Description = dataset._record_dataset._description
    is_asked = purpose != "fit" and description.first.arguments.remainder != "keep"
    is_short = description.last_batch_size != description.batch_spec.batch_size or description.drops_padding_rows
    is_fixed = any(tensor.shape[0] is not None for tensor in keras_checks.declared_inputs(model))
    is_split = keras_checks.device_count(model) > 1 or workers.is_sharded_by_keras()
    if not (is_asked and is_short and (is_fixed or is_split)):
        return False
    if purpose == "predict":
        reading.rows_left = description.num_rows if _KEEPING_ROWS.issuperset(dataset._methods) else None
        if reading.rows_left is None or workers.is_sharded_by_keras():
            raise ValueError(
                "This model needs full batches, and the rows that fill the last one cannot be told from real ones. "
                "Pass the dataset as `parsed_tfrecords` gives it, with an index, or through `keras_dsops.distribute`."
            )
    elif has_own_steps(model, ["test_step"]):
        raise ValueError(
            "This model needs full batches, and its own `test_step` would count the rows that fill the last one. "
            'Choose a `batch_size` that divides the records, or pass `training=True` with `remainder="drop"`.'
        )
    return True


def wraps_integers() -> bool:
    """JAX and torch turn 64-bit integers into 32-bit ones without a word. Keras has had a setting since 3.16."""
    if (backend := keras.backend.backend()) == "tensorflow":
        return False
    if hasattr(keras.config, "x64_mode"):
        return keras.config.x64_mode() == "off"
    return backend == "jax" and not sys.modules["jax"].config.jax_enable_x64
