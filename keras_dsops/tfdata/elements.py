"""The parts of an `(x, y, w)` element, and the integers in them that a backend would change."""

from typing import Any

import keras
import tensorflow as tf

from keras_dsops.ops.common import require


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
    return is_wide and keras.backend.backend() != "tensorflow" and keras.config.x64_mode() == "off"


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
