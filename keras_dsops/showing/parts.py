"""The parts of a batch, each with what is known of the feature that it came from."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_dsops.batches.roles import Path, Roles
from keras_dsops.features.base import item_of
from keras_dsops.features.boxes import Boxes
from keras_dsops.features.class_label import ClassLabel
from keras_dsops.features.headers import image_format
from keras_dsops.features.padded import Padded
from keras_dsops.messages import counted, text_of

_VALUES_SHOWN = 6
_CHARACTERS_SHOWN = 40


class Part(NamedTuple):
    """`role` is 0, 1 or 2 for `x`, `y` and `w`. `values` is an array, or for boxes, a dict of arrays."""

    role: int
    name: str
    values: Any
    spec: Any = None
    class_names: Sequence[Any] | None = None
    feature: str | None = None

    def text(self, row: int) -> str:
        if isinstance(self.spec, Boxes):
            return counted(int(np.sum(self.values["labels"][row] >= 0)), "box")
        value, names = np.asarray(self.values[row], self.values.dtype), self.class_names
        if names and value.dtype.kind == "f" and value.shape == (len(names),):
            likeliest = [number for number in np.argsort(-value, kind="stable")[:3] if value[number] >= 0.005]
            return ", ".join(f"{names[n]}" + f" {value[n]:.2f}" * bool(value[n] < 0.995) for n in likeliest)
        if names and value.dtype.kind in "iu" and value.ndim < 2:
            return _joined([self.name_of(number) for number in value.ravel().tolist() if number >= 0])
        shown = _joined(list(map(_text, value.ravel()[: _VALUES_SHOWN + 1].tolist())))
        return f"{shown} (shape {list(value.shape)})" if value.size > _VALUES_SHOWN or value.ndim > 1 else shown

    def name_of(self, number: int) -> str:
        names = self.class_names or ()
        return str(names[number] if number < len(names) else number)


def _joined(texts: list[str]) -> str:
    return ", ".join(texts[:_VALUES_SHOWN]) + ", ..." * (len(texts) > _VALUES_SHOWN)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        if format := image_format(value):
            return f"<{format}, {counted(len(value), 'byte')}>"
        text = text_of(value)
        return text[:_CHARACTERS_SHOWN] + "..." * (len(text) > _CHARACTERS_SHOWN)
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def parts_of(
    element: Any, roles: Roles, schema: Mapping[str, Any], changed: Collection[int], class_names: Sequence[Any] | None
) -> list[Part]:
    """`changed` has the roles that a transform was run on. `class_names` are the dataset's."""
    # Those of a `ClassLabel` belong to that feature alone. Others are TFDS's, for the label.
    class_names = None if any(isinstance(spec, ClassLabel) for spec in schema.values()) else class_names
    sources, parts = roles.parts(), list[Part]()

    def add(path: Path, value: Any) -> None:
        source = sources.get(path)
        spec = schema.get(source) if isinstance(source, str) else None
        spec = item_of(spec.stored_as if isinstance(spec, Padded) else spec)
        name = "/".join(map(str, path[1:])) or (source if isinstance(source, str) else "xyw"[path[0]])
        is_changed = path[0] in changed
        if isinstance(spec, Boxes) and isinstance(value, dict) and value.keys() == {"boxes", "labels"}:
            names = getattr(schema.get(spec.labels or ""), "names", None) or class_names
            parts.append(Part(path[0], name, keras.tree.map_structure(_array, value), spec, names))
        elif isinstance(value, dict | list | tuple):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                add((*path, key), inner)
        elif isinstance(source, list | tuple) and not is_changed and value.shape[1:] == [len(source)]:
            parts.extend(Part(path[0], *column) for column in zip(source, _array(value).T, strict=True))
        else:
            names = spec.names if isinstance(spec, ClassLabel) else class_names if path == (1,) else None
            spec = None if isinstance(spec, Boxes) else spec
            parts.append(Part(path[0], name, _array(value), spec, None if is_changed else names, str(source)))

    for role, value in enumerate([element] if roles.label is None else element):
        is_as_named = isinstance(value, dict) and value.keys() == {path[-1] for path in sources if path[0] == role}
        # tf.data sorts a dict, and the user's own order reads better.
        add((role,), {path[1]: value[path[1]] for path in sources if path[0] == role} if is_as_named else value)
    return parts


def _array(value: Any) -> np.ndarray:
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    value = value.to_tensor() if isinstance(value, tf.RaggedTensor) else value
    return (tf.cast(value, tf.float32) if value.dtype == tf.bfloat16 else value).numpy()
