"""What the ops share."""

import re
from typing import Any

import tensorflow as tf

from keras_dsops.messages import check_choice

variant_of = tf.data.experimental.to_variant


def check_dataset(dataset: object) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"`dataset` must be a `tf.data.Dataset`. Received: {type(dataset).__name__}")


def determinism(deterministic: bool | None) -> str:
    check_choice("deterministic", deterministic, (None, True, False))
    return "default" if deterministic is None else str(deterministic).lower()


def require(condition: tf.Tensor, *message: str | tf.Tensor) -> Any:
    """A context whose ops run only if `condition` holds everywhere; else the graph fails with `message`."""
    parts = [part.replace("'", "`") if isinstance(part, str) else part for part in message]  # Assert escapes quotes.
    text = parts[0] if len(parts) == 1 else tf.strings.join(parts)
    return tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[text])])


def scope_for(name: str, problem: str) -> tf.name_scope:
    """An op's own error names only its node, so the node's name has to carry the feature and the fix."""
    return tf.name_scope(f"feature_{re.sub(r'[^A-Za-z0-9_./-]', '_', name)}__{problem}")
