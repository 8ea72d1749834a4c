"""`Padded`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import check_choice, check_int
from keras_dsops.ops.common import require
from keras_dsops.options import MAX_WIDTH
from keras_dsops.records.columns import Values
from keras_dsops.schema.features.base import Encoded, Feature, ListLength, Samples
from keras_dsops.schema.features.shaping import as_ragged, padded_to
from keras_dsops.schema.requirements import Requirement


@dataclasses.dataclass(frozen=True)
class Padded:
    """A list of varying length, padded at its end. `"name:mask"` marks its real values.

    >>> features = {"tokens": Padded(128, truncate=True)}

    Args:
        length: The width of every batch, or with `Bucket` or `Pack`, the most values that a record may have. A longer
            list is an error when the dataset is built. `None`: a batch is as wide as its longest list.
        multiple: Rounds a width that varies up to a multiple of this.
        value: What it is padded with. For strings, 0 stands for `""`.
        truncate: Keep the first `length` values of a longer list.
        of: How the list is stored, as in `Tensor("int16", (None,), "raw")`, or `Image(64)` for frames.
            `None`: told from the data.
    """

    length: int | None = None
    _: dataclasses.KW_ONLY
    multiple: int | None = None
    value: Any = 0
    truncate: bool = False
    of: Any = None

    def __post_init__(self) -> None:
        for name in ("length", "multiple"):
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_int(name, size, 1, MAX_WIDTH))
        check_choice("truncate", self.truncate, (True, False))
        if self.truncate and self.length is None:
            raise ValueError("`truncate` needs a length to cut lists to, as in `Padded(128, truncate=True)`.")
        value = self.value.item() if isinstance(self.value, np.generic) else self.value
        if not isinstance(value, int | float | str | bytes):
            raise TypeError(f"`value` must be a number or a string. Received: {self.value!r}")
        object.__setattr__(self, "value", value.encode() if isinstance(value, str) else value)

    @property
    def stored_as(self) -> Any:
        """`of`, or while there is no data to tell it from, a plain list of values like `value`."""
        dtype = {float: tf.float32, bytes: tf.string}.get(type(self.value), tf.int64)
        return self.of or tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)


@dataclasses.dataclass(frozen=True)
class PaddedFeature(Feature):
    """`stored` reads the list."""

    stored: Feature = dataclasses.field(kw_only=True)

    spec_types = (Padded,)

    def requirements(self) -> list[Requirement]:
        if self.stored.list_length is None:
            raise ValueError(
                f"`Padded` takes a list, but feature {self.name!r} is stored as {self.stored.describe()[0]}. Give `of` "
                "a spec whose first size varies, as in `Padded(of=Tensor('float32', (None, 3)))`."
            )
        _check_value(self.name, self.spec.value, self.dtype)
        return self.stored.requirements()

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return self.stored.column(parsed)

    def finish(self, column: Any) -> Any:
        lists, length, multiple = as_ragged(column), self.spec.length, self.spec.multiple or 1
        longest = tf.reduce_max(tf.concat([lists.row_lengths(), [1]], 0))
        if length is None:
            return padded_to(lists, longest + -longest % multiple, self.padding)
        if self.spec.truncate:
            return padded_to(lists, length, self.padding)
        problem = f" values, but may have {length}. Raise that, or pass `Padded({length}, truncate=True)`."
        with require(longest <= length, f"A list of feature {self.name!r} has ", tf.as_string(longest), problem):
            return padded_to(lists, length, self.padding)

    def describe(self) -> tuple[str, str]:
        spec, steps = self.spec, self.stored.list_length
        remarks = [
            f"padded with {spec.value!r}" if spec.value else "padded",
            f" to a multiple of {spec.multiple}" if spec.multiple else "",
            ", truncated" * spec.truncate,
        ]
        return str([spec.length, *(steps.step_shape if steps else ())]), "".join(remarks)

    def normalised(self) -> Any:
        return dataclasses.replace(self.spec, of=self.spec.of and self.stored.normalised())

    def completed(self, samples: Samples) -> Any:
        return dataclasses.replace(self.spec, of=samples.complete_list(self.name, self.spec.of))

    @property
    def sources(self) -> list[str]:
        return self.stored.sources

    def linked(self, features: Mapping[str, Feature]) -> Feature:
        return dataclasses.replace(self, stored=self.stored.linked(features))

    @property
    def decoder(self) -> Encoded | None:
        return self.stored.decoder

    def encoded(self, parsed: Mapping[str, Any]) -> Any:
        return self.stored.encoded(parsed)

    def from_decoded(self, decoded: Any) -> Any:
        return self.stored.from_decoded(decoded)

    def list_spec(self) -> Any:
        return self.spec

    def as_array(self, values: Values) -> np.ndarray:
        return self.stored.as_array(values)

    @property
    def list_length(self) -> ListLength | None:
        return self.stored.list_length

    @property
    def padding(self) -> Any:
        return self.spec.value or None

    @property
    def dtype(self) -> tf.DType:
        return self.stored.dtype

    @property
    def must_be_stored(self) -> bool:
        return self.spec.of is None or self.stored.must_be_stored

    @property
    def is_dense(self) -> bool:
        steps = self.list_length
        return self.spec.length is not None and steps is not None and None not in steps.step_shape

    @property
    def can_be_saved(self) -> bool:
        return self.stored.can_be_saved

    @property
    def needs_whole_record(self) -> bool:
        return self.stored.needs_whole_record

    @property
    def is_random(self) -> bool:
        return self.stored.is_random

    @property
    def decodes_one_by_one(self) -> bool:
        return self.stored.decodes_one_by_one

    @property
    def decoded_bytes(self) -> int:
        return (self.spec.length or 1) * self.step_bytes


def _check_value(name: str, value: Any, dtype: tf.DType) -> None:
    if dtype == tf.string or isinstance(value, bytes):
        fits = dtype == tf.string and (isinstance(value, bytes) or not value)
    elif dtype.is_integer or dtype.is_bool:
        low, high = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
        fits = low <= value <= high and value == int(value)
    else:
        fits = True
    if not fits:
        raise ValueError(f"Feature {name!r} holds {dtype.name}, so it cannot be padded with `value={value!r}`.")
