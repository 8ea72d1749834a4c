"""Names such as `"tokens:mask"`, whose values follow from a list and from where it lies in its row."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import check_choice
from keras_dsops.records.columns import Values
from keras_dsops.schema.features.base import Feature
from keras_dsops.schema.features.shaping import pad_value
from keras_dsops.schema.requirements import Requirement

# `None` is the list's own. Each name is also a method of `PaddedRows` and of `PackedRows`.
_DTYPES = {
    "mask": tf.bool,
    "length": tf.int32,
    "segments": tf.int32,
    "positions": tf.int32,
    "next": None,
    "has_next": tf.float32,
}
SUFFIXES = tuple(f":{kind}" for kind in _DTYPES)


@dataclasses.dataclass(frozen=True)
class Derived:
    """The spec of `"source:kind"`. A schema that has it also has `source`."""

    source: str
    kind: str

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, _DTYPES)

    @classmethod
    def named(cls, name: object) -> "Derived | None":
        source, _, kind = str(name).rpartition(":")
        return cls(source, kind) if source and kind in _DTYPES else None


@dataclasses.dataclass(frozen=True)
class DerivedFeature(Feature):
    """It has no column of its own. `features_of` gives it its `source`."""

    source: Feature | None = dataclasses.field(default=None, kw_only=True)

    spec_types = (Derived,)

    @property
    def _list(self) -> Feature:
        if self.source is None or self.source.list_length is None:
            raise ValueError(
                f"{self.name!r} needs {self.spec.source!r} to be a list that is padded. Give it the spec `Padded()`."
            )
        return self.source

    @property
    def sources(self) -> list[str]:
        return [self.spec.source]

    def linked(self, features: Mapping[str, Feature]) -> Feature:
        source = features.get(self.spec.source)
        return dataclasses.replace(self, source=source and source.linked(features))

    def requirements(self) -> list[Requirement]:
        return []

    def column(self, parsed: Mapping[str, Any]) -> Any:
        raise TypeError(f"{self.name!r} is made from the rows of a batch, not from records.")

    def of_rows(self, rows: Any) -> tf.Tensor:
        """`rows` is the source's `PaddedRows` or `PackedRows`."""
        return getattr(rows, self.spec.kind)()

    def as_array(self, values: Values) -> np.ndarray:
        return self._list.lengths_in(values)

    def describe(self) -> tuple[str, str]:
        shape = self._list.describe()[0]
        width = shape[1:-1].partition(",")[0] if shape.startswith("[") else None
        return {"length": "[]", "next": shape}.get(self.spec.kind, f"[{width}]"), "derived"

    @property
    def stored_keys(self) -> list[str]:
        return []

    @property
    def dtype(self) -> tf.DType:
        return _DTYPES[self.spec.kind] or self._list.dtype

    @property
    def padding(self) -> Any:
        return self._list.padding if self.spec.kind == "next" else None

    @property
    def is_dense(self) -> bool:
        return self._list.is_dense

    @property
    def decoded_bytes(self) -> int:
        return self._list.decoded_bytes if self.spec.kind == "next" or self.is_dense else 0


class PaddedRows:
    """Lists that have a row each. `values` is their padded tensor, in which a list may have been cut short."""

    def __init__(self, values: tf.Tensor, column: Any, padding: Any) -> None:
        self._values, self._column, self._padding = values, column, padding

    @functools.cached_property
    def _places(self) -> tf.Tensor:
        width = self._values.shape[1]
        return tf.range(tf.shape(self._values)[1] if width is None else width)

    @functools.cached_property
    def _lengths(self) -> tf.Tensor:
        width = tf.size(self._places)
        if not isinstance(self._column, tf.RaggedTensor):
            return tf.fill(tf.shape(self._column)[:1], tf.minimum(tf.shape(self._column)[1], width))
        return tf.minimum(tf.cast(self._column.row_lengths(), tf.int32), width)

    def _is_before(self, ends: tf.Tensor) -> tf.Tensor:
        return self._places < tf.expand_dims(ends, 1)

    def length(self) -> tf.Tensor:
        return self._lengths

    def mask(self) -> tf.Tensor:
        return self._is_before(self._lengths)

    def segments(self) -> tf.Tensor:
        return tf.cast(self.mask(), tf.int32)

    def positions(self) -> tf.Tensor:
        return self._places * self.segments()

    def has_next(self) -> tf.Tensor:
        return tf.cast(self._is_before(self._lengths - 1), tf.float32)

    def next(self) -> tf.Tensor:
        """What follows a list's last value is padding already."""
        values = self._values
        last = tf.fill(tf.shape(values[:, :1]), pad_value(self._padding, values.dtype))
        return tf.ensure_shape(tf.concat([values[:, 1:], last], 1), values.shape)
