"""Batches whose width varies, in a model that XLA compiles.

MERGED: What `fit`, `evaluate` and `predict` would reject obscurely, or get wrong in silence.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.distribution import devices_needing_even_batches
from keras_dsops.internals.fit import KerasCall, applies_class_weights
from keras_dsops.loader.description import Description, MixDescription
from keras_dsops.messages import listing, warn
from keras_dsops.ops import stages
from keras_dsops.plan.bucketing import Bucketing
from keras_dsops.plan.packing import Packing
from keras_dsops.tfdata.elements import named_parts
from keras_dsops.tfdata.weights import with_class_weights

_warned = weakref.WeakSet[keras.Model]()


def warn_of_compiling_often(model: keras.Model, description: Description, element_spec: Any) -> None:
    is_compiled = keras.backend.backend() != "torch" and model.jit_compile and not model.run_eagerly
    lists = [feature for feature in description.features_of_unplanned_width if feature.list_length]
    of_any_width = [feature.name for feature in lists if not getattr(feature.spec, "multiple", None)]
    has_few_widths = not of_any_width and (lists or description.is_arranged_by(Bucketing))
    if not is_compiled or has_few_widths or model in _warned or not (varying := _varying(element_spec)):
        return
    _warned.add(model)
    if of_any_width:
        name = of_any_width[0]
        fix = (
            f"Pass `batching=keras_dsops.Bucket({name!r})` for a few widths, or for one, "
            f"`features={{{name!r}: keras_dsops.Padded(length)}}`."
        )
    else:
        fix = "Give them one width, as `Boxes(max_boxes=)` and `TextVectorization(output_sequence_length=)` do."
    warn(
        f"The width of {listing(varying)} varies from batch to batch, and XLA compiles the model again for each new "
        f"width, which can take far longer than the steps do. {fix}"
    )


def for_several_steps_a_call(model: keras.Model, dataset: Any) -> Any:
    """On JAX, Keras stacks batches of a static size whatever their widths, and fails. It checks the others first."""
    is_stacked = keras.backend.backend() == "jax" and model.steps_per_execution > 1
    if not (is_stacked and isinstance(dataset, tf.data.Dataset) and _varying(spec := dataset.element_spec)):
        return dataset

    def of_any_size(part: Any) -> Any:
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if isinstance(part, tf.TensorSpec) else part

    return stages.with_spec(dataset, tf.nest.map_structure(of_any_size, spec))


def _varying(element_spec: Any) -> list[str]:
    dense = ((name, spec) for name, spec in named_parts(element_spec) if isinstance(spec, tf.TensorSpec))
    return [name for name, spec in dense if spec.shape.rank and not spec.shape[1:].is_fully_defined()]


_DISTRIBUTE = "Pass `keras_dsops.distribute(dataset, strategy)` in its place."
_ON_TPUS = (
    'On TPUs, pass the dataset itself to Keras, with `remainder="drop"` or `"pad"`, a `batch_size` that is a multiple '
    "of the replicas, and only dense numbers (choose them with `inputs=`, or make them with `transform=`)."
)
# These calls give the same batches, but for the fillers, when they are made on a dataset that has none.
_REPEATABLE_CALLS = {"map", "prefetch", "repeat", "skip", "take", "with_options"}
_NOTABLE_PADDING_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Offer:
    """What the user passed to Keras.

    Attributes:
        dataset: A `RecordDataset`, or something made from one.
        origin: The `RecordDataset`.
        calls: The names of the methods that were called on the way, such as `("map", "prefetch")`.
        element_spec: Of a global batch.
        length: Its cardinality.
        without_fillers: Makes the same dataset, with a short last batch in place of a padded one.
    """

    dataset: Any
    origin: Any
    calls: tuple[str, ...]
    element_spec: Any
    length: int
    without_padding_rows: Callable[[], Any]

    @property
    def description(self) -> Description:
        return self.origin._description


def fit_to_call(request: KerasCall, offer: Offer) -> Any:
    """Checks the dataset against the model, and gives Keras another form of it where that makes a result right."""
    _check_label(request, offer.element_spec)
    _check_classes(request, offer.description)
    _check_types(request, offer.element_spec)
    _check_weights(request, offer.description, offer.element_spec)
    _check_order(request, offer.origin._pipeline)
    warn_of_compiling_often(request.model, offer.description, offer.element_spec)
    dataset = offer.dataset
    if request.purpose == "fit":
        _warn_of_padding_rows_in_logs(offer.description)
        dataset = _with_even_epochs(request, offer)
    elif offer.description.batch_spec.remainder == "pad" and _padding_row_count(offer.description) != 0:
        dataset = _unpadded(request, offer)
    request.read_instead(for_several_steps_a_call(request.model, dataset))
    return dataset


def beside_padding(map_func: Callable[..., Any], description: Description) -> Callable[..., Any]:
    """`map_func`, or if it is how Keras applies `class_weight`, a form of it that accepts the weights of fillers."""
    has_weights = any(member.selectors.sample_weight is not None for member in description.members)
    marks_padding_rows = description.batch_spec.remainder == "pad" and not has_weights
    return with_class_weights(map_func) if marks_padding_rows and applies_class_weights(map_func) else map_func


def _with_even_epochs(request: KerasCall, offer: Offer) -> Any:
    """Keras carries one pass over several epochs, and cuts an epoch short where the pass ends: 10, 1, 10, 1 steps."""
    dataset, length, steps = offer.dataset, offer.length, request.steps_per_epoch
    if not steps or not (length == tf.data.UNKNOWN_CARDINALITY or (steps < length and length % steps)):
        return dataset
    if "take" in offer.calls:
        warn(
            f"`steps_per_epoch={steps}` does not divide the batches that `take` leaves, so some epochs will be short. "
            "Use only one of the two."
        )
        return dataset
    return dataset.repeat()


def _padding_row_count(description: Description) -> int | None:
    return None if description.num_rows is None else -description.num_rows % description.batch_spec.batch_size


def _warn_of_padding_rows_in_logs(description: Description) -> None:
    fillers = _padding_row_count(description) if description.batch_spec.remainder == "pad" else None
    if fillers and fillers > _NOTABLE_PADDING_SHARE * (description.num_rows or 0):
        warn(
            f'`remainder="pad"` adds {fillers:,} rows to {description.num_rows:,}. They are not trained on, but `fit` '
            "counts them in the loss that it logs, and in `metrics`. `evaluate` and `weighted_metrics` leave them out."
        )


def _unpadded(request: KerasCall, offer: Offer) -> Any:
    """Keras would count the fillers in the loss and in unweighted metrics, and would predict for them."""
    if obstacle := _needs_full_batches(request.model, offer):
        effect = (
            "`predict` ends with rows for them; keep the first `dataset.num_records`"
            if request.purpose == "predict"
            else "the loss and `metrics` count them; use `weighted_metrics`, which do not"
        )
        warn(f'The rows that `remainder="pad"` adds cannot be taken out, because {obstacle}. So {effect}.')
        return offer.dataset
    return offer.without_padding_rows()


def _needs_full_batches(model: keras.Model, offer: Offer) -> str | None:
    if calls := [call for call in offer.calls if call not in _REPEATABLE_CALLS]:
        return f"`{calls[0]}` was called on the dataset"
    if any(tensor.shape[0] is not None for tensor in getattr(model, "inputs", None) or ()):
        return "the model has a fixed batch size"
    if isinstance(offer.dataset, tf.data.Dataset) and max(_replica_count(model), devices_needing_even_batches()) > 1:
        return "Keras itself shares the batches among the devices"
    return None


def _check_order(request: KerasCall, pipeline: Any) -> None:
    description = pipeline.description
    is_deterministic = description.first.arguments.tuning.deterministic
    is_training = any(member.arguments.is_training for member in description.members)
    if request.purpose == "predict" and isinstance(description, MixDescription):
        warn("`predict` was given a mix, which has other records on every pass. Predict on each of its datasets.")
    elif request.purpose == "predict" and description.is_arranged_by(Packing):
        warn(
            "`predict` was given packed data, so its rows are not the records, nor in their order. For a row a "
            "record, leave out `batching`, and give the list the spec `Padded(length)`."
        )
    elif request.purpose == "predict" and (description.batch_spec.shuffle or not is_deterministic):
        fix = "`shuffle=False`" if is_deterministic else "`shuffle=False` and `Tuning(deterministic=True)`"
        warn(
            "`predict` was given data in a new order on every pass, so its rows match neither the files nor any "
            f"other loop over the dataset. Build the dataset with {fix}."
        )
    elif request.purpose != "fit" and is_training and any(member.is_augmented for member in pipeline.members):
        warn(
            f"Random augmentation is on in the data given to `{request.purpose}`, since that counts as training data. "
            "Build the dataset with `training=False`."
        )
    elif request.purpose != "fit" and any(member.sample for member in description.members):
        warn(
            f"`sample` repeats or leaves out records in the data given to `{request.purpose}`, since that counts as "
            "training data. Build the dataset with `training=False`."
        )


def _check_label(request: KerasCall, element_spec: Any) -> None:
    model = request.model
    has_own_steps = any(
        getattr(type(model), method) is not getattr(keras.Model, method)
        for method in ("train_step", "test_step", "compute_loss")
    )
    if request.purpose == "predict" or model.loss is None or has_own_steps:
        return
    labels = [spec for name, spec in named_parts(element_spec) if name.startswith("y")]
    if not labels:
        raise ValueError(
            f"`{request.purpose}` needs labels for its loss, but the dataset has only inputs. Name the feature to "
            "learn, as in `parsed_tfrecords(files, label='species')`; `dataset.schema` lists the features."
        )
    if any(spec.dtype == tf.string for spec in labels):
        raise ValueError(f"A loss cannot take a label that is a string. {_NUMBER_THE_LABELS}")


_NUMBER_THE_LABELS = "Turn it into class numbers, with `features={label_name: keras_dsops.ClassLabel(), ...}`."
_trained_classes = weakref.WeakKeyDictionary[keras.Model, tuple[Any, ...]]()


def _check_classes(request: KerasCall, description: Description) -> None:
    """Each dataset that tells its classes from its own records may number them in its own way."""
    if request.purpose == "fit":
        _trained_classes[request.model] = description.class_names or ()
    trained, own = _trained_classes.get(request.model), description.class_names
    if request.purpose == "evaluate" and trained and own and own != trained[: len(own)]:
        warn(
            f"The model was trained on the classes {listing(trained, 5)}, but this data numbers {listing(own, 5)}, so "
            "its labels mean other classes. Build it with `features=train.schema`."
        )


def _check_types(request: KerasCall, element_spec: Any) -> None:
    backend, specs = keras.backend.backend(), named_parts(element_spec)
    strings = [name for name, spec in specs if spec.dtype == tf.string]
    fix = "Leave them out with `inputs=`, or turn them into numbers with `transform=`."
    if strings and all(name.startswith("y") for name in strings):
        fix = f"That is the label. {_NUMBER_THE_LABELS}"
    if strings and backend != "tensorflow":
        raise ValueError(f"The {backend} backend cannot take strings: {listing(strings)}. {fix}")
    if strings and request.model.jit_compile:
        warn(
            f"XLA, which Keras uses by default on a GPU, cannot take strings: {listing(strings)}. The model will run "
            f"without it, which can be slower. {fix}"
        )
        _switch_off_xla(request.model)
    rejected = {"tensorflow": (), "jax": tf.RaggedTensorSpec}.get(backend, tf.RaggedTensorSpec | tf.SparseTensorSpec)
    if names := [name for name, spec in specs if isinstance(spec, rejected)]:
        raise ValueError(
            f"The {backend} backend cannot take ragged or sparse input: {listing(names)}. "
            "Give it the spec `Padded()`, or leave the feature to be inferred."
        )


def _switch_off_xla(model: keras.Model) -> None:
    model.jit_compile = False
    for kind in ("train", "test", "predict"):
        if getattr(model, f"{kind}_function") is not None:
            getattr(model, f"make_{kind}_function")(force=True)


def _check_weights(request: KerasCall, description: Description, element_spec: Any) -> None:
    """Keras lines weights up with the last axis of a loss. That fails, unless the axis is as long as the batch."""
    if request.purpose == "predict" or type(element_spec) is not tuple or len(element_spec) != 3:
        return
    _, label, weight = element_spec
    if not (isinstance(label, tf.TensorSpec) and isinstance(weight, tf.TensorSpec) and weight.shape.rank == 1):
        return
    is_sparse = "sparse" in str(getattr(request.model.loss, "__name__", request.model.loss)).lower()
    loss_axes = (label.shape.as_list() if label.shape.rank else [])[1:]
    loss_axes = loss_axes if is_sparse and loss_axes[-1:] != [1] else loss_axes[:-1]
    if loss_axes and loss_axes[-1] in (None, description.batch_spec.batch_size):
        rows = ", ".join([":", *["None"] * len(loss_axes)])
        warn(
            f"The weights have one value a row, but a label of shape {label.shape} can give a loss several, and Keras "
            f"would then apply them to columns. If so, pass `dataset.map(lambda x, y, w: (x, y, w[{rows}]))`."
        )


def check_devices(request: KerasCall, offer: Offer) -> None:
    """For a dataset that has not been through `distribute`."""
    model, replicas, description = request.model, _replica_count(request.model), offer.description
    specs = tf.nest.flatten(offer.element_spec)
    is_dense = all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in specs if spec is not None)
    if not _is_even(description, devices_needing_even_batches()):
        problem = f"JAX cannot split the short last batch among the devices. {_DISTRIBUTE}"
    elif replicas == 1:
        return
    elif len(model.distribute_strategy.extended.worker_devices) < replicas:
        raise ValueError(f"TensorFlow would lose records in sharing this dataset among workers. {_DISTRIBUTE}")
    elif is_dense and _is_even(description, replicas):
        return
    else:
        fix = _ON_TPUS if _is_tpu(model.distribute_strategy) else _DISTRIBUTE
        problem = f"Keras cannot split this dataset exactly among {replicas} replicas. {fix}"
    if not offer.calls:
        raise ValueError(problem)
    warn(problem)  # A later call, such as `take`, may have removed the cause.


def _is_tpu(strategy: object) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def _replica_count(model: keras.Model) -> int:
    return model.distribute_strategy.num_replicas_in_sync if keras.backend.backend() == "tensorflow" else 1


def _is_even(description: Description, replicas: int) -> bool:
    records = 0 if description.batch_spec.remainder != "keep" else description.num_rows
    return replicas == 1 or (
        records is not None and description.batch_spec.batch_size % replicas == records % replicas == 0
    )
