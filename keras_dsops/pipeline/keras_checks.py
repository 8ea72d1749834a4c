"""What a Keras backend or strategy would reject obscurely, or get wrong in silence."""

from typing import Any

import keras
import tensorflow as tf

from keras_dsops.messages import listing
from keras_dsops.ops.common import require
from keras_dsops.pipeline.recipe import Recipe

_DISTRIBUTE = "Pass `keras_dsops.distribute(dataset, strategy)` in its place."


def _named(element: Any) -> list[tuple[str, Any]]:
    """Each tensor of an element, named as in `x['age']`."""
    parts = zip(("x", "y", "sample_weight"), element if type(element) is tuple else (element,), strict=False)
    return [
        (role + "".join(f"[{key!r}]" for key in path), value)
        for role, part in parts
        for path, value in keras.tree.flatten_with_path(part)
    ]


def check_model(model: keras.Model, recipe: Recipe, element_spec: Any) -> None:
    backend, specs = keras.backend.backend(), _named(element_spec)
    strings = [name for name, spec in specs if spec.dtype == tf.string]
    if strings and (backend != "tensorflow" or model.jit_compile):
        raise ValueError(
            f"{'`jit_compile=True`' if backend == 'tensorflow' else f'The {backend} backend'} cannot take strings: "
            f"{listing(strings)}. Leave them out with `inputs=`, or turn them into numbers with `transform=`."
        )
    rejected = {"tensorflow": (), "jax": tf.RaggedTensorSpec}.get(backend, tf.RaggedTensorSpec | tf.SparseTensorSpec)
    if names := [name for name, spec in specs if isinstance(spec, rejected)]:
        raise ValueError(
            f"The {backend} backend cannot take ragged or sparse input: {listing(names)}. "
            "Use `tf.io.FixedLenSequenceFeature`, which pads, or leave the feature to be inferred."
        )
    if backend == "tensorflow" and (replicas := model.distribute_strategy.num_replicas_in_sync) > 1:
        if len(model.distribute_strategy.extended.worker_devices) < replicas:
            raise ValueError(f"TensorFlow would lose records in sharing this dataset among workers. {_DISTRIBUTE}")
        if strings or not all(isinstance(spec, tf.TensorSpec) for _, spec in specs) or not _is_even(recipe, replicas):
            raise ValueError(f"Keras cannot split this dataset exactly among {replicas} replicas. {_DISTRIBUTE}")
    distribution = keras.distribution.distribution()
    is_stock = isinstance(distribution, keras.distribution.DataParallel) and "get_data_layout" not in vars(distribution)
    if is_stock and not _is_even(recipe, distribution.device_mesh.shape[0]):
        raise ValueError(f"JAX cannot split the short last batch among the devices. {_DISTRIBUTE}")


def _is_even(recipe: Recipe, replicas: int) -> bool:
    records = 0 if recipe.remainder != "keep" else recipe.num_records
    return replicas == 1 or (records is not None and recipe.batch_size % replicas == records % replicas == 0)


def wraps_integers(element_spec: Any) -> bool:
    """JAX and torch turn 64-bit integers into 32-bit ones without a word."""
    is_wide = any(spec.dtype in (tf.int64, tf.uint64) for _, spec in _named(element_spec))
    return is_wide and keras.backend.backend() != "tensorflow" and keras.config.x64_mode() == "off"


def check_integers(*parts: Any) -> Any:
    element = parts if len(parts) > 1 else parts[0]
    for name, value in _named(element):
        if isinstance(value, tf.Tensor) and value.dtype in (tf.int64, tf.uint64):
            narrowed = tf.cast(value, tf.int32 if value.dtype == tf.int64 else tf.uint32)
            message = (
                f"{name} holds an integer beyond 32 bits, which the {keras.backend.backend()} backend would wrap. "
                "Hash, look up or cast it with `transform=`, or leave it out with `inputs=`."
            )
            with require(tf.cast(narrowed, value.dtype) == value, message):
                element = tf.nest.map_structure(lambda part: tf.identity(part) if part is value else part, element)  # noqa: B023
    return element
