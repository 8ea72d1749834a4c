"""Sample weights that make padding rows count for nothing."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def zero_weights(label: Any, weight: Any, is_real: tf.Tensor) -> Any:
    """`weight`, or ones if it is `None`, with zeros on the padding rows."""
    if weight is None:
        return tf.nest.map_structure(lambda part: _by_row(tf.cast(is_real, tf.float32), _weight_rank(part)), label)

    def masked(values: tf.Tensor) -> tf.Tensor:
        return tf.where(_by_row(is_real, values.shape.rank), values, tf.zeros_like(values))

    return tf.nest.map_structure(masked, weight)


def with_class_weights(add_class_weights: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's function refuses data that has weights already, even if they only mark padding rows."""

    def weighted(x: Any, y: Any, is_real: tf.Tensor | None = None) -> Any:
        x, y, weight = add_class_weights(x, y)
        return x, y, weight if is_real is None else zero_weights(y, weight, is_real > 0)

    return weighted


def _weight_rank(label: Any) -> int:
    """Keras lines a weight up with the *last* axes of a loss, so `[batch]` suits only a loss with one value a row.

    `[batch, 1, 1]` suits a loss of the label's rank (sparse classes) or of one less (all others).
    """
    is_vector = label.shape.rank == 2 and (label.dtype.is_floating or label.shape[1] == 1)
    return 1 if is_vector else label.shape.rank or 1


def _by_row(values: tf.Tensor, rank: int) -> tf.Tensor:
    return tf.reshape(values, [-1] + [1] * (rank - 1))
