"""What happens when `fit`, `evaluate` or `predict` is given a dataset: which form of it they read, and how.

A `dataset` here is a `DerivedDataset`, or the result of `distribute`. Both have `_for(reader)`, the `_record_dataset`
that they are made from, and the `_methods` that were called on that. After `distribute`, there may be no such dataset.
"""

from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals import fit
from keras_dsops.internals.callbacks import callbacks_given_to
from keras_dsops.internals.distribution import lay_out_each_batch, read_between_steps
from keras_dsops.internals.fit import KerasCall, KerasInput
from keras_dsops.internals.models import has_own_steps
from keras_dsops.internals.steps import ModelSteps, Reading
from keras_dsops.loader.description import Description
from keras_dsops.ops import stages
from keras_dsops.ops.rows import row_count
from keras_dsops.tfdata import keras_checks, labels, workers
from keras_dsops.tfdata.elements import filled_up, named_parts, with_class_weights
from keras_dsops.tfdata.iterator import cursors_in
from keras_dsops.tfdata.padded_lists import padded_lists
from keras_dsops.tfdata.placement import on_host
from keras_dsops.tfdata.views import Reader

_KEEPING_ROWS = {"cache", "map", "prefetch", "with_options"}
_RAGGED = "The dataset has ragged input, which few layers take. To pad it, give it the spec `Padded()`."


@on_host()
def take_in(call: KerasCall, given: Any) -> Any:
    """Returns what the call now reads."""
    model, purpose, is_shared = call.model, call.purpose, not isinstance(given, tf.data.Dataset)
    busy = [cursor for each in fit.keras_calls() if each.method == "fit" for cursor in cursors_in(each.dataset)]
    dataset = checked_view(given, model, purpose, busy)
    origin, reading = dataset._record_dataset, Reading()
    lists = [] if purpose == "predict" else padded_lists(dataset)
    description, has_padding_rows = origin and origin._description, False
    if purpose == "fit":
        _before_training(call, dataset)
    if origin is not None:
        has_padding_rows = description.is_padded and description.short_rows != 0
        if not is_shared:
            workers.check_processes(purpose, origin._positions, dataset._methods, int(dataset.cardinality()))
            if purpose != "fit" and _needs_full_batches(model, description):
                dataset, has_padding_rows = _with_full_batches(dataset, model, purpose, reading), True
            dataset = _for_devices(dataset, model, has_padding_rows)
        if purpose == "fit":
            dataset = _with_even_epochs(dataset, call.steps_per_epoch)
    if class_weight := call.setup["class_weight"]:
        labels.refuse_class_weights(lists)
        dataset = _with_class_weights(dataset, class_weight, description)
    spec = batch_spec_of(dataset)
    if purpose != "predict":
        reading.marks = labels.marks_for(model, spec, lists, has_padding_rows)
    if any(isinstance(part, tf.RaggedTensorSpec) for _, part in named_parts(spec)):
        reading.advice = _RAGGED
    dataset = dataset._for_keras() if is_shared else _for_several_steps_a_call(model, dataset)
    adapter = fit.read(call, dataset, is_shared, origin._cursor.rewinder() if origin is not None else lambda: None)
    if not is_shared:
        lay_out_each_batch(call)
        read_between_steps(call, dataset)
    if reading.marks or reading.advice or reading.rows_left is not None:
        ModelSteps.of(model).follow(adapter, reading)
    return dataset


def batch_spec_of(dataset: Any) -> Any:
    """Of a batch before it is cut up among replicas."""
    return dataset.element_spec if isinstance(dataset, tf.data.Dataset) else dataset.sized.element_spec[0]


def view_of(given: Any, model: keras.Model, purpose: str, busy: list[Any]) -> Any:
    """`given` may be any input of Keras. `busy` are the cursors of the data that is being trained on."""
    if not isinstance(given, KerasInput):
        return given
    needs_labels = purpose != "predict" and labels.needs_every_label(model)
    return given._for(Reader(purpose, needs_labels, tuple(busy)))  # type: ignore[attr-defined]


def checked_view(given: Any, model: keras.Model, purpose: str, busy: list[Any]) -> Any:
    dataset = view_of(given, model, purpose, busy)
    if (origin := dataset._record_dataset) is not None:
        spec = batch_spec_of(dataset)
        if purpose != "predict":
            labels.check_labels(model, purpose, origin._description, spec, padded_lists(dataset))
        keras_checks.check(model, purpose, origin._pipeline, spec)
    return dataset


def _before_training(call: KerasCall, dataset: Any) -> None:
    if (origin := dataset._record_dataset) is not None:
        keras_checks.remember(call.model, origin._description, batch_spec_of(dataset))
    if isinstance(call.validation_data, KerasInput):  # Otherwise its error would come only after an epoch.
        checked_view(call.validation_data, call.model, "evaluate", cursors_in(dataset))
    callbacks = callbacks_given_to(call)
    for callback in callbacks:
        getattr(callback, "_before_other_callbacks", lambda _: None)(callbacks)


def _with_even_epochs(dataset: Any, steps: int | None) -> Any:
    """Keras carries one pass over several epochs, and cuts an epoch short where the pass ends: 10, 1, 10, 1 steps."""
    length = int(dataset.cardinality())
    is_uneven = steps and (length == tf.data.UNKNOWN_CARDINALITY or (steps < length and length % steps))
    return dataset.repeat() if is_uneven else dataset


def _with_class_weights(dataset: Any, class_weight: Any, description: Description | None) -> Any:
    weigh = fit.class_weigher(class_weight)
    if description and description.is_padded and not any(each.selectors.sample_weight for each in description.members):
        weigh = with_class_weights(weigh)
    return dataset.map(weigh)


def _needs_full_batches(model: keras.Model, description: Description) -> bool:
    """Whether the user asked for batches of one size, this reader's have another, and the model cannot take that."""
    is_asked = description.first.arguments.remainder != "keep"
    is_short = description.last_batch_size != description.batch_spec.batch_size or description.drops_padding_rows
    is_fixed = any(tensor.shape[0] is not None for tensor in keras_checks.declared_inputs(model))
    return is_asked and is_short and (is_fixed or keras_checks.device_count(model) > 1 or workers.is_sharded_by_keras())


def _with_full_batches(dataset: Any, model: keras.Model, purpose: str, reading: Reading) -> Any:
    """The rows that this adds are left out of the loss and the metrics, and cut from the predictions."""
    description = dataset._record_dataset._description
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
    size, is_tuple = description.batch_spec.batch_size, type(dataset.element_spec) is tuple
    return dataset.map(lambda *parts: filled_up(parts if is_tuple else parts[0], size))


def _for_devices(dataset: Any, model: keras.Model, has_padding_rows: bool) -> Any:
    """For a dataset that has not been through `distribute`."""
    if (problem := keras_checks.problem_with_devices(model, dataset, has_padding_rows)) is None:
        return dataset
    if not dataset._methods:
        raise ValueError(problem)
    if ModelSteps.of(model).make:  # A prepared model weights any split rightly.
        return dataset
    devices, is_tuple = keras_checks.device_count(model), type(dataset.element_spec) is tuple

    def checked(*parts: Any) -> Any:
        """A later method, such as `take`, may have removed the cause."""
        with stages.require(row_count(parts) % devices == 0, problem):
            return tf.nest.map_structure(tf.identity, parts if is_tuple else parts[0])

    return dataset.map(checked)


def _for_several_steps_a_call(model: keras.Model, dataset: Any) -> Any:
    """On JAX, Keras stacks batches of a static size whatever their widths, and fails. It checks the others first."""
    is_stacked = keras.backend.backend() == "jax" and model.steps_per_execution > 1
    if not (is_stacked and keras_checks.varying_parts(spec := dataset.element_spec)):
        return dataset

    def of_any_size(part: Any) -> Any:
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if isinstance(part, tf.TensorSpec) else part

    return stages.with_spec(dataset, tf.nest.map_structure(of_any_size, spec))
