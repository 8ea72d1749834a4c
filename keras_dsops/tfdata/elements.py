"""The `(x, y, w)` of a batch: how it is put together, weighted and checked."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.loader.arguments import Selector, Selectors
from keras_dsops.ops.rows import row_count
from keras_dsops.ops.stages import require
from keras_dsops.records.columns import ROUNDED_BESIDE_FLOATS


def named_parts(element: Any) -> list[tuple[str, Any]]:
    """Each tensor of an element, named as in `x['age']`."""
    parts = zip(("x", "y", "sample_weight"), element if type(element) is tuple else (element,), strict=False)
    return [
        (role + "".join(f"[{key!r}]" for key in path), value)
        for role, part in parts
        for path, value in keras.tree.flatten_with_path(part)
        if value is not None
    ]


def wraps_integers(element_spec: Any) -> bool:
    """JAX and torch turn 64-bit integers into 32-bit ones without a word."""
    is_wide = any(spec.dtype in (tf.int64, tf.uint64) for _, spec in named_parts(element_spec))
    return is_wide and keras.backend.backend() != "tensorflow" and not _has_64_bits()


def _has_64_bits() -> bool:
    """Keras has had the setting since 3.16. Before, JAX had its own, and torch kept all 64."""
    if hasattr(keras.config, "x64_mode"):
        return keras.config.x64_mode() != "off"
    return keras.backend.backend() != "jax" or sys.modules["jax"].config.jax_enable_x64


def check_integers(*parts: Any) -> Any:
    element = parts if len(parts) > 1 else parts[0]
    for name, value in named_parts(element):
        if isinstance(value, tf.Tensor) and value.dtype in (tf.int64, tf.uint64):
            narrowed = tf.cast(value, tf.int32 if value.dtype == tf.int64 else tf.uint32)
            message = (
                f"{name} holds an integer beyond 32 bits, which the {keras.backend.backend()} backend would wrap. "
                "Hash, look up or cast it with `transform=`, or leave it out with `inputs=`."
            )
            with require(tf.cast(narrowed, value.dtype) == value, message):
                element = tf.nest.map_structure(lambda part: tf.identity(part) if part is value else part, element)  # noqa: B023
    return element


def with_batch_size(element_spec: Any, rows: int | None) -> Any:
    """Only a dense tensor can declare its number of rows."""

    def resized(spec: Any) -> Any:
        return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec

    return tf.nest.map_structure(resized, element_spec)


def assemble(selectors: Selectors, features: Mapping[str, Any]) -> tuple[Any, ...]:
    """`(x,)`, `(x, y)` or `(x, y, w)`."""
    return tuple(select(selector, features) for selector in vars(selectors).values() if selector is not None)


def select(selector: Selector, features: Mapping[str, Any]) -> Any:
    if isinstance(selector, str):
        return features[selector]
    if isinstance(selector, Mapping):
        return {key: select(part, features) for key, part in selector.items()}
    return _side_by_side(list(selector), [features[name] for name in selector])


def _side_by_side(names: list[str], columns: list[Any]) -> tf.Tensor:
    for name, column in zip(names, columns, strict=True):
        if not isinstance(column, tf.Tensor) or not column.shape[1:].is_fully_defined():
            raise ValueError(f"Feature {name!r} varies in length, so it cannot be put beside others. Use a dict.")
        if (column.dtype == tf.string) != (columns[0].dtype == tf.string):
            raise ValueError(
                f"Features {names[0]!r} and {name!r} cannot be put side by side, as one holds strings. "
                "Use a dict, such as {'numbers': [...], 'text': ...}."
            )
    dtypes = {column.dtype for column in columns}
    if len(dtypes) > 1:
        common = tf.float32 if any(dtype.is_floating for dtype in dtypes) else tf.int64
        with _unless_rounded(names, columns) if common == tf.float32 else contextlib.nullcontext():
            columns = [tf.cast(column, common) for column in columns]
    if all(column.shape.rank == 1 for column in columns):
        # Whole-column copies and one transpose are much faster than a stack along the last axis.
        return tf.transpose(tf.stack(columns))
    return tf.concat([tf.reshape(column, [-1, column.shape[1:].num_elements()]) for column in columns], 1)


def _unless_rounded(names: list[str], columns: list[tf.Tensor]) -> Any:
    """All integers that float32 may be unable to hold are checked together, since a table may have hundreds."""
    wide = {
        name: each for name, each in zip(names, columns, strict=True) if each.dtype.is_integer and each.dtype.size > 2
    }
    if not wide:
        return contextlib.nullcontext()
    flat = [tf.cast(each if each.shape.rank == 1 else tf.reshape(each, [-1]), tf.int64) for each in wide.values()]
    integers = tf.concat(flat, 0)
    rounded = tf.where(tf.cast(tf.cast(integers, tf.float32), tf.int64) != integers)
    ends = tf.cumsum(tf.concat(tf.shape_n(flat, tf.int64), 0))
    # With none rounded, the minimum is the largest int64, and so lies past all features.
    culprit = tf.reduce_sum(tf.cast(ends <= tf.reduce_min(rounded), tf.int32))
    name = tf.gather([*map(repr, wide), ""], culprit)
    return require(culprit == len(wide), "Feature ", name, ROUNDED_BESIDE_FLOATS)


def zero_weights(label: Any, weight: Any, is_real: tf.Tensor) -> Any:
    """`weight`, or ones if it is `None`, with zeros on the padding rows.

    That zero is -0.0. It tells such a row from a real one of weight 0, through any `map`, cache or service.
    """
    if weight is None:
        ones = tf.ones_like(is_real, tf.float32)
        weight = tf.nest.map_structure(lambda part: _by_row(ones, _weight_rank(part)), label)

    def masked(values: tf.Tensor) -> tf.Tensor:
        values = tf.cast(values, tf.float32) if values.dtype.is_integer else values
        return tf.where(_by_row(is_real, values.shape.rank), values, tf.cast(-0.0, values.dtype))

    return tf.nest.map_structure(masked, weight)


def with_class_weights(add_class_weights: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's function refuses data that has weights already, even if they only mark padding rows."""

    def weighted(x: Any, y: Any, is_real: tf.Tensor | None = None) -> Any:
        x, y, weight = add_class_weights(x, y)
        return x, y, weight if is_real is None else zero_weights(y, weight, tf.reshape(is_real > 0, [-1]))

    return weighted


def filled_up(batch: Any, size: int) -> Any:
    """With copies of its rows, up to that static size. If it has a label, the copies get no weight."""
    count = row_count(batch)
    rows = tf.range(size, dtype=tf.int64)
    batch = tf.nest.map_structure(lambda part: tf.gather(part, rows % count), batch)
    if type(batch) is not tuple or len(batch) == 1:
        return batch
    x, y, *weight = batch
    return x, y, zero_weights(y, weight[0] if weight else None, rows < count)


def _weight_rank(label: Any) -> int:
    """Keras lines a weight up with the *last* axes of a loss, so `[batch]` suits only a loss with one value a row.

    `[batch, 1, 1]` suits a loss of the label's rank (sparse classes) or of one less (all others).
    """
    is_vector = label.shape.rank == 2 and (label.dtype.is_floating or label.shape[1] == 1)
    return 1 if is_vector else label.shape.rank or 1


def _by_row(values: tf.Tensor, rank: int) -> tf.Tensor:
    return tf.reshape(values, [-1] + [1] * (rank - 1))
