"""What `fit`, `evaluate` and `predict` would reject obscurely, get wrong in silence, or be slow at.

A `dataset` here is what the user passed to Keras: a `DerivedDataset`, or the result of `distribute` for one. Both have
`_record_dataset`, the `_methods` that were called on that, and `_without_padding_rows()`.
"""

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
from keras_dsops.tfdata.elements import named_parts, with_class_weights

_DISTRIBUTE = "Pass `keras_dsops.distribute(dataset, strategy)` in its place."
_TPU_STRATEGIES = (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy)
_ON_TPUS = (
    'On TPUs, pass the dataset itself to Keras, with `remainder="drop"` or `"pad"`, a `batch_size` that is a multiple '
    "of the replicas, and only dense numbers (choose them with `inputs=`, or make them with `transform=`)."
)
# These methods give the same batches, but for the padding rows, when they are called on a dataset that has none.
_REPEATABLE_METHODS = {"map", "prefetch", "repeat", "skip", "take", "with_options"}
_NOTABLE_PADDING_SHARE = 0.01
_NUMBER_THE_LABELS = "Turn it into class numbers, with `features={label_name: keras_dsops.ClassLabel(), ...}`."
_trained_classes = weakref.WeakKeyDictionary[keras.Model, tuple[Any, ...]]()
_warned_of_compiling = weakref.WeakSet[keras.Model]()


def suit_to_call(call: KerasCall, dataset: Any, element_spec: Any, length: int) -> Any:
    """Checks the dataset against the model. Returns it, or another form of it where that makes a result right."""
    description = dataset._record_dataset._description
    _check_label(call, element_spec)
    _check_classes(call, description)
    _check_types(call, element_spec)
    _check_weights(call, description, element_spec)
    _check_order(call, dataset._record_dataset._pipeline)
    _warn_of_compiling_often(call.model, description, element_spec)
    if call.purpose == "fit":
        _warn_of_padding_rows_in_logs(description)
        dataset = _with_even_epochs(dataset, length, call.steps_per_epoch)
    elif description.batch_spec.remainder == "pad" and description.short_rows != 0:
        dataset = _unpadded(call, dataset)
    return _for_several_steps_a_call(call.model, dataset)


def beside_padding(map_func: Callable[..., Any], description: Description) -> Callable[..., Any]:
    """`map_func`, or if it is how Keras applies `class_weight`, a form of it that takes padding rows' weights."""
    has_weights = any(member.selectors.sample_weight is not None for member in description.members)
    marks_padding_rows = description.batch_spec.remainder == "pad" and not has_weights
    return with_class_weights(map_func) if marks_padding_rows and applies_class_weights(map_func) else map_func


def _with_even_epochs(dataset: Any, length: int, steps: int | None) -> Any:
    """Keras carries one pass over several epochs, and cuts an epoch short where the pass ends: 10, 1, 10, 1 steps."""
    if not steps or not (length == tf.data.UNKNOWN_CARDINALITY or (steps < length and length % steps)):
        return dataset
    if "take" in dataset._methods:
        warn(
            f"`steps_per_epoch={steps}` does not divide the batches that `take` leaves, so some epochs will be short. "
            "Use only one of the two."
        )
        return dataset
    return dataset.repeat()


def _warn_of_padding_rows_in_logs(description: Description) -> None:
    rows = description.num_rows or 0
    added = -rows % description.batch_spec.batch_size
    if description.batch_spec.remainder == "pad" and added > _NOTABLE_PADDING_SHARE * rows:
        warn(
            f'`remainder="pad"` adds {added:,} rows to {rows:,}. They are not trained on, but `fit` counts them in the '
            "loss that it logs, and in `metrics`. `evaluate` and `weighted_metrics` leave them out."
        )


def _unpadded(call: KerasCall, dataset: Any) -> Any:
    """Keras would count the padding rows in the loss and in unweighted metrics, and would predict for them."""
    if methods := [method for method in dataset._methods if method not in _REPEATABLE_METHODS]:
        obstacle = f"`{methods[0]}` was called on the dataset"
    elif any(tensor.shape[0] is not None for tensor in getattr(call.model, "inputs", None) or ()):
        obstacle = "the model has a fixed batch size"
    elif isinstance(dataset, tf.data.Dataset) and max(_replica_count(call.model), devices_needing_even_batches()) > 1:
        obstacle = "Keras itself shares the batches among the devices"
    else:
        return dataset._without_padding_rows()
    effect = (
        "`predict` ends with rows for them; keep the first `dataset.num_records`"
        if call.purpose == "predict"
        else "the loss and `metrics` count them; use `weighted_metrics`, which do not"
    )
    warn(f'The rows that `remainder="pad"` adds cannot be taken out, because {obstacle}. So {effect}.')
    return dataset


def _check_order(call: KerasCall, pipeline: Any) -> None:
    description = pipeline.description
    is_deterministic = description.first.arguments.tuning.deterministic
    is_training = any(member.arguments.is_training for member in description.members)
    if call.purpose == "predict" and isinstance(description, MixDescription):
        warn("`predict` was given a mix, which has other records on every pass. Predict on each of its datasets.")
    elif call.purpose == "predict" and description.packs_records:
        warn(
            "`predict` was given packed data, so its rows are not the records, nor in their order. For a row a "
            "record, leave out `batching`, and give the list the spec `Padded(length)`."
        )
    elif call.purpose == "predict" and (description.batch_spec.shuffle or not is_deterministic):
        fix = "`shuffle=False`" if is_deterministic else "`shuffle=False` and `Tuning(deterministic=True)`"
        warn(
            "`predict` was given data in a new order on every pass, so its rows match neither the files nor any "
            f"other loop over the dataset. Build the dataset with {fix}."
        )
    elif call.purpose != "fit" and is_training and any(member.is_augmented for member in pipeline.members):
        warn(
            f"Random augmentation is on in the data given to `{call.purpose}`, since that counts as training data. "
            "Build the dataset with `training=False`."
        )
    elif call.purpose != "fit" and any(member.sample for member in description.members):
        warn(
            f"`sample` repeats or leaves out records in the data given to `{call.purpose}`, since that counts as "
            "training data. Build the dataset with `training=False`."
        )


def _check_label(call: KerasCall, element_spec: Any) -> None:
    model = call.model
    has_own_steps = any(
        getattr(type(model), method) is not getattr(keras.Model, method)
        for method in ("train_step", "test_step", "compute_loss")
    )
    if call.purpose == "predict" or model.loss is None or has_own_steps:
        return
    labels = [spec for name, spec in named_parts(element_spec) if name.startswith("y")]
    if not labels:
        raise ValueError(
            f"`{call.purpose}` needs labels for its loss, but the dataset has only inputs. Name the feature to "
            "learn, as in `parsed_tfrecords(files, label='species')`; `dataset.schema` lists the features."
        )
    if any(spec.dtype == tf.string for spec in labels):
        raise ValueError(f"A loss cannot take a label that is a string. {_NUMBER_THE_LABELS}")


def _check_classes(call: KerasCall, description: Description) -> None:
    """Each dataset that tells its classes from its own records may number them in its own way."""
    if call.purpose == "fit":
        _trained_classes[call.model] = description.class_names or ()
    trained, own = _trained_classes.get(call.model), description.class_names
    if call.purpose == "evaluate" and trained and own and own != trained[: len(own)]:
        warn(
            f"The model was trained on the classes {listing(trained, 5)}, but this data numbers {listing(own, 5)}, so "
            "its labels mean other classes. Build it with `features=train.schema`."
        )


def _check_types(call: KerasCall, element_spec: Any) -> None:
    backend, specs = keras.backend.backend(), named_parts(element_spec)
    strings = [name for name, spec in specs if spec.dtype == tf.string]
    fix = "Leave them out with `inputs=`, or turn them into numbers with `transform=`."
    if strings and all(name.startswith("y") for name in strings):
        fix = f"That is the label. {_NUMBER_THE_LABELS}"
    if strings and backend != "tensorflow":
        raise ValueError(f"The {backend} backend cannot take strings: {listing(strings)}. {fix}")
    if strings and call.model.jit_compile:
        warn(
            f"XLA, which Keras uses by default on a GPU, cannot take strings: {listing(strings)}. The model will run "
            f"without it, which can be slower. {fix}"
        )
        _switch_off_xla(call.model)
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


def _check_weights(call: KerasCall, description: Description, element_spec: Any) -> None:
    """Keras lines weights up with the last axis of a loss. That fails, unless the axis is as long as the batch."""
    if call.purpose == "predict" or type(element_spec) is not tuple or len(element_spec) != 3:
        return
    _, label, weight = element_spec
    if not (isinstance(label, tf.TensorSpec) and isinstance(weight, tf.TensorSpec) and weight.shape.rank == 1):
        return
    is_sparse = "sparse" in str(getattr(call.model.loss, "__name__", call.model.loss)).lower()
    loss_axes = (label.shape.as_list() if label.shape.rank else [])[1:]
    loss_axes = loss_axes if is_sparse and loss_axes[-1:] != [1] else loss_axes[:-1]
    if loss_axes and loss_axes[-1] in (None, description.batch_spec.batch_size):
        rows = ", ".join([":", *["None"] * len(loss_axes)])
        warn(
            f"The weights have one value a row, but a label of shape {label.shape} can give a loss several, and Keras "
            f"would then apply them to columns. If so, pass `dataset.map(lambda x, y, w: (x, y, w[{rows}]))`."
        )


def _warn_of_compiling_often(model: keras.Model, description: Description, element_spec: Any) -> None:
    is_compiled = keras.backend.backend() != "torch" and model.jit_compile and not model.run_eagerly
    lists = [feature for feature in description.features_of_unplanned_width if feature.list_length]
    of_any_width = [feature.name for feature in lists if not getattr(feature.spec, "multiple", None)]
    has_few_widths = not of_any_width and (lists or any(not each.packs_records for each in description.arrangers))
    if not is_compiled or has_few_widths or model in _warned_of_compiling or not (varying := _varying(element_spec)):
        return
    _warned_of_compiling.add(model)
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


def _for_several_steps_a_call(model: keras.Model, dataset: Any) -> Any:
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


def check_devices(call: KerasCall, dataset: Any) -> None:
    """For a dataset that has not been through `distribute`."""
    model, replicas, description = call.model, _replica_count(call.model), dataset._record_dataset._description
    specs = tf.nest.flatten(dataset.element_spec)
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
        fix = _ON_TPUS if isinstance(model.distribute_strategy, _TPU_STRATEGIES) else _DISTRIBUTE
        problem = f"Keras cannot split this dataset exactly among {replicas} replicas. {fix}"
    if not dataset._methods:
        raise ValueError(problem)
    warn(problem)  # A later method, such as `take`, may have removed the cause.


def _replica_count(model: keras.Model) -> int:
    return model.distribute_strategy.num_replicas_in_sync if keras.backend.backend() == "tensorflow" else 1


def _is_even(description: Description, replicas: int) -> bool:
    spec = description.batch_spec
    rows = description.num_rows if spec.remainder == "keep" else 0
    return replicas == 1 or (rows is not None and spec.batch_size % replicas == rows % replicas == 0)
