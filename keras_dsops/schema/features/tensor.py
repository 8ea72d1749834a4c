"""`Tensor`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

from keras_dsops.messages import DataError, check_choice, check_int
from keras_dsops.ops.common import require
from keras_dsops.ops.specs import MAX_VALUES
from keras_dsops.records.columns import Values
from keras_dsops.records.kernels.layouts import BYTES
from keras_dsops.records.tensor_protos import MAX_FILLED_BYTES, MAX_FILLED_BYTES_TOGETHER, declared_by
from keras_dsops.schema.features.base import Encoded, ListLength, Samples
from keras_dsops.schema.features.serialized import ADVICE, parse_tensors, too_much_together
from keras_dsops.schema.features.shaping import in_steps, shaped
from keras_dsops.schema.requirements import DTYPES, Requirement, dense_requirement, filled_key

LIST_ENCODINGS = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
LIST_ENCODING_OF = {dtype: encoding for encoding, dtype in LIST_ENCODINGS.items()}

_MOST_BYTES_PARSED = 2**24


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array of any dtype, stored as bytes or as a flat list.

    >>> features = {"pixels": Tensor("float32", (28, 28)), "audio": Tensor("int16", (None,), "raw")}

    Args:
        dtype: The dtype delivered. An integer that does not fit it is an error.
        shape: The shape in one record. The first size may be `None`: it is padded to the batch's longest.
        encoding: `"raw"` (little-endian bytes), `"serialized"` (`tf.io.serialize_tensor`), `"int64_list"`,
            `"float_list"` or `"bytes_list"`. `None`: told from the data.
        default_value: A number that fills the tensor of a record that lacks it, and pads a size that varies.
            `None`: padding is 0, and a missing tensor is an error unless it is a list of varying length.
    """

    dtype: Any
    shape: Any = ()
    encoding: str | None = None
    _: dataclasses.KW_ONLY
    default_value: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", tf.as_dtype(self.dtype).name)
        sizes = [self.shape] if isinstance(self.shape, int) else self.shape
        shape = tuple(None if size in (None, -1) else check_int("shape", size, 1, MAX_VALUES) for size in sizes)
        object.__setattr__(self, "shape", shape)
        if None in shape[1:] and shape != (None, None):
            raise ValueError(f"Only the first size of a `Tensor` may be unknown. Received: shape={shape}")
        check_int("the size of `shape`", self.step_size, 1, MAX_VALUES)
        check_choice("encoding", self.encoding, (None, "raw", "serialized", *LIST_ENCODINGS))
        if self.encoding not in (None, "serialized") and (self.dtype == "string") != (self.encoding == "bytes_list"):
            raise ValueError(f"A `Tensor` of {self.dtype} cannot have the encoding {self.encoding!r}.")
        if self.default_value is not None and (
            self.dtype == "string" or not isinstance(self.default_value, int | float)
        ):
            raise ValueError(f"`default_value` must be a number, for a numeric dtype. Received: {self.default_value!r}")
        dtype, default = tf.as_dtype(self.dtype), self.default_value
        if default and dtype.is_integer and not (dtype.min <= default <= dtype.max and default == int(default)):
            raise ValueError(f"{self.dtype} cannot hold `default_value={default!r}`. Choose another dtype or default.")

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def step_shape(self) -> list[int]:
        return [size for size in self.shape if size is not None]

    @property
    def step_size(self) -> int:
        return math.prod(self.step_shape)


class TensorFeature(Encoded):
    """It counts as encoded only if its `encoding` is not one of the lists."""

    spec_types = (Tensor,)

    @property
    def _list_dtype(self) -> tf.DType | None:
        return LIST_ENCODINGS.get(self.spec.encoding)

    def requirements(self) -> list[Requirement]:
        name, spec = self.name, self.spec
        if spec.encoding is None:
            raise ValueError(f"Feature {name!r} needs an `encoding`, since there is no data to tell it from.")
        if self._list_dtype is None:
            requirement = Requirement(name, tf.string, self.is_list, 1, optional=self.is_list)
            return [requirement if self.is_list else requirement.with_default(self.stored_default)]
        if spec.shape == (None, None):
            if not self.is_list:
                raise ValueError(f"Feature {name!r} has two unknown sizes, which only a feature list can have.")
            return [Requirement(name, self._list_dtype, True)]
        requirement = dense_requirement(name, self._list_dtype, spec.step_size, spec.varies, self.is_list)
        return [requirement if spec.varies else requirement.with_default(self.stored_default)]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        name, spec, fill = self.name, self.spec, self.stored_default
        stored = parsed[filled_key(name) if self.has_default and not (self._list_dtype and spec.varies) else name]
        if self._list_dtype is None:
            return self.decode(stored)
        if spec.shape != (None, None):
            stored = in_steps(name, stored, spec.step_shape, fill) if spec.varies else shaped(stored, spec.step_shape)
        return tf.ragged.map_flat_values(lambda values: _cast(name, values, self.dtype), stored)

    def decode(self, encoded: tf.Tensor) -> Any:
        if self.spec.encoding == "serialized":
            return parse_tensors(self.name, encoded, self.dtype, self.spec.shape)
        return _from_raw_bytes(self.name, self.spec, encoded)

    @property
    def decoder(self) -> Encoded | None:
        return None if self._list_dtype else self

    def encoded(self, parsed: Mapping[str, Any]) -> Any:
        return parsed[filled_key(self.name) if self.has_default else self.name]

    def fault_in(self, value: bytes) -> str | None:
        spec, size = self.spec, self.spec.step_size * self.dtype.size
        expected = f"feature {self.name!r} must be {spec.dtype} of shape {spec.shape}"
        if spec.encoding == "raw":
            fits = len(value) % size == 0 if spec.varies else len(value) == size
            return (
                None if fits else f"{expected}, in {'a multiple of ' * spec.varies}{size} bytes, but has {len(value)}"
            )
        parsed = _parsed(self.name, spec, value)
        return parsed if isinstance(parsed, str) else None

    def finish(self, column: Any) -> Any:
        """The default also pads, so a record that lacks the tensor is all default, like one of a fixed shape."""
        if not (isinstance(column, tf.RaggedTensor) and self.spec.default_value):
            return super().finish(column)
        # If no record of the batch has values, one step is kept for the default to show in.
        shape = column.bounding_shape()
        dense = column.to_tensor(self._filled([]), shape=tf.concat([shape[:1], tf.maximum(shape[1:], 1)], 0))
        return tf.ensure_shape(dense, column.shape)

    def as_array(self, values: Values) -> np.ndarray:
        spec = self.spec
        if self._list_dtype is None:
            values = _decoded_values(self.name, spec, values)
        elif spec.dtype != "string":
            values = Values(values.counts, values.items.astype(self.dtype.as_numpy_dtype))
        default = None if spec.default_value is None else [spec.default_value]
        return values.lists(spec.step_shape) if spec.varies else values.rows(spec.shape, default)

    @property
    def padding(self) -> Any:
        return self.spec.default_value

    @property
    def item_shape(self) -> tuple[int | None, ...]:
        return self.spec.shape

    @property
    def list_length(self) -> ListLength | None:
        name, shape = self.name, self.spec.shape
        if not shape:
            return None
        step_size = math.prod(size or 1 for size in shape[1:])
        if self.spec.encoding == "raw":
            return ListLength(shape[1:], name, step_size * self.dtype.size, "bytes")
        if self.spec.encoding == "serialized":
            return ListLength(shape[1:], name, 1, "first size")
        return ListLength(shape[1:], name, 1 if self.is_list else step_size)

    def list_spec(self) -> Any:
        if not (self.spec.shape or self._list_dtype):
            return None
        return self.spec if self.spec.varies else dataclasses.replace(self.spec, shape=(None, *self.spec.shape[1:]))

    def describe(self) -> tuple[str, str]:
        return str(list(self.spec.shape)), "padded" if self.spec.varies else ""

    def completed(self, samples: Samples) -> Any:
        item = self.completed_item(samples)
        return item if item.encoding in LIST_ENCODINGS else super().completed(samples)

    def completed_item(self, samples: Samples) -> Tensor:
        name, spec, written = self.name, self.spec, samples.stored.get(self.name)
        if isinstance(written, Tensor) and written.encoding == "raw" and written.dtype != spec.dtype:
            raise DataError(
                f"Feature {name!r} was written as raw {written.dtype}, whose bytes cannot be read as {spec.dtype}. "
                "Leave it to be inferred, and cast it in `transform`."
            )
        if spec.encoding:
            return spec
        kind, usage = samples.feature_counts.main_usage(name)
        if kind == BYTES and usage.filled and is_tensor_proto(samples.first_bytes(name)[0]):
            return dataclasses.replace(spec, encoding="serialized")
        if spec.dtype == "string":
            return dataclasses.replace(spec, encoding="bytes_list")
        return dataclasses.replace(spec, encoding=LIST_ENCODING_OF[DTYPES[kind]] if kind > BYTES else "raw")

    @property
    def stored_default(self) -> Any:
        """One number of a list, or the bytes of the whole tensor."""
        if not self.has_default:
            return None
        if self._list_dtype is not None:
            return self._filled([]).astype(self._list_dtype.as_numpy_dtype)
        filled = self._filled([size or 0 for size in self.spec.shape])
        return filled.tobytes() if self.spec.encoding == "raw" else tf.make_tensor_proto(filled).SerializeToString()

    def _filled(self, shape: list[int]) -> np.ndarray:
        return np.full(shape, self.spec.default_value, self.dtype.as_numpy_dtype)

    @property
    def has_default(self) -> bool:
        return self.spec.default_value is not None

    @property
    def is_dense(self) -> bool:
        return not self.spec.varies

    @property
    def decodes_one_by_one(self) -> bool:
        return self.spec.encoding == "serialized"

    @property
    def decoded_bytes(self) -> int:
        """A serialized tensor may be much larger than its record."""
        return self.spec.step_size * self.dtype.size * (self.spec.encoding == "serialized")


def _parsed(name: str, spec: Tensor, serialized: bytes) -> tf.Tensor | str:
    """The tensor, or what is wrong with it. It is made only if what it declares is in order."""
    expected, declared = f"feature {name!r} must be {spec.dtype} of shape {spec.shape}", declared_by(serialized)
    if declared and declared.dtype == spec.dtype:
        is_same_rank = len(declared.shape) == len(spec.shape)
        if not (
            is_same_rank and all(own in (None, size) for own, size in zip(spec.shape, declared.shape, strict=True))
        ):
            return f"{expected}, but has the shape {declared.shape}"
        if declared.is_too_large:
            return (
                f"feature {name!r} repeats a value to fill the shape {declared.shape}, which takes "
                f"{declared.filled_bytes:,} bytes; the limit is {MAX_FILLED_BYTES:,}. {ADVICE}"
            )
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return tf.io.parse_tensor(serialized, spec.dtype)
    return f"{expected}, but is no serialized tensor of that dtype"


def _parsed_arrays(name: str, spec: Tensor, strings: list[bytes]) -> Iterator[np.ndarray]:
    declared = filter(None, map(declared_by, strings))
    if sum(each.filled_bytes for each in declared if not each.is_too_large) > MAX_FILLED_BYTES_TOGETHER:
        raise DataError(too_much_together(name))
    for string in strings:
        if isinstance(parsed := _parsed(name, spec, string), str):
            raise DataError(f"In a record, {parsed}. `verify(files, decode=features)` names the record.")
        yield parsed.numpy()


def _from_raw_bytes(name: str, spec: Tensor, encoded: tf.Tensor) -> Any:
    dtype = tf.as_dtype(spec.dtype)
    lengths, size = tf.cast(tf.strings.length(encoded), tf.int64), spec.step_size * dtype.size
    expected = f"{'a multiple of ' * spec.varies}{size} bytes, for {spec.dtype} of shape {spec.shape}"
    fits = lengths % size == 0 if spec.varies else lengths == size
    found = tf.as_string(tf.reduce_max(tf.where(fits, tf.zeros_like(lengths), lengths)))
    with require(fits, f"Feature {name!r} must hold {expected}, but a record has ", found):
        data = tf.io.decode_raw(tf.strings.reduce_join(encoded), tf.uint8)
    data = tf.reshape(data, [-1, *spec.step_shape, *[dtype.size] * (dtype.size > 1)])
    values = tf.cast(data, dtype) if dtype.is_bool else tf.bitcast(data, dtype)
    return tf.RaggedTensor.from_row_lengths(values, lengths // size, validate=False) if spec.varies else values


def _decoded_values(name: str, spec: Tensor, encoded: Values) -> Values:
    """Each record has one string, or none."""
    strings, dtype = encoded.as_bytes().tolist(), tf.as_dtype(spec.dtype)
    if spec.encoding == "serialized":
        arrays = list(_parsed_arrays(name, spec, strings))
        sizes, items = np.array([np.size(array) for array in arrays], np.int64), np.zeros(0, dtype.as_numpy_dtype)
        items = np.concatenate([items, *(np.asarray(array, items.dtype).ravel() for array in arrays)])
        fits = sizes % spec.step_size == 0 if spec.varies else sizes == spec.step_size
    else:
        lengths, step_bytes = np.fromiter(map(len, strings), np.int64), spec.step_size * dtype.size
        fits = lengths % step_bytes == 0 if spec.varies else lengths == step_bytes
        sizes, items = lengths // dtype.size, np.frombuffer(b"".join(strings * bool(fits.all())), dtype.as_numpy_dtype)
    if not fits.all():
        raise DataError(f"A record's {name!r} is not {spec.dtype} of shape {spec.shape}. Correct it, or `features`.")
    counts = encoded.counts.astype(np.int64)
    counts[counts > 0] = sizes
    return Values(counts, items)


def _cast(name: str, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    converted = values if values.dtype == dtype else tf.cast(values, dtype)
    if values.dtype == dtype or not (dtype.is_integer or dtype.is_bool):
        return converted
    message = f"Feature {name!r} holds a value that {dtype.name} cannot represent. Choose a wider dtype."
    with require(tf.cast(converted, values.dtype) == values, message):
        return tf.identity(converted)


def is_tensor_proto(value: bytes) -> bool:
    """Random bytes hardly ever come back unchanged from a round trip that drops unknown fields."""
    if len(value) > _MOST_BYTES_PARSED:  # Parsing could take many times its size, so its first three tags must do.
        return value[0:5:2] == b"\x08\x12\x12"  # The dtype, the shape and its first size.
    try:
        proto = tensor_pb2.TensorProto.FromString(value)
    except DecodeError:
        return False
    proto.DiscardUnknownFields()
    return bool(proto.dtype) and proto.HasField("tensor_shape") and proto.SerializeToString() == value
