"""Turns dicts into Examples, and notes the schema that restores them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.features.tensor import LIST_ENCODINGS, Tensor
from keras_dsops.messages import listing, warn
from keras_dsops.records.framing import MAX_RECORD_BYTES
from keras_dsops.schema.schema import Schema
from keras_dsops.writing.rows import flattened


class Encoder:
    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}
        self.records = 0

    def encode(self, row: object) -> bytes:
        if not isinstance(row, Mapping):
            raise TypeError(
                f"Record {self.records} must be a dict from name to value. Received: {type(row).__name__}. "
                "For pairs, use `dataset.map(lambda x, y: {'x': x, 'y': y})`."
            )
        example = tf.train.Example()
        for name, value in flattened(row):
            try:
                if value is not None:
                    self._columns.setdefault(name, _Column()).write(value, example.features.feature[name])
            except (ValueError, OverflowError) as error:
                raise ValueError(f"Record {self.records}, feature {name!r}: {error}") from error
        if example.ByteSize() > MAX_RECORD_BYTES:
            raise ValueError(
                f"Record {self.records} has {example.ByteSize():,} bytes; the limit is {MAX_RECORD_BYTES:,}."
            )
        self.records += 1
        return example.SerializeToString(deterministic=True)

    def finish(self) -> Schema:
        if rounded := [name for name, column in self._columns.items() if column.is_rounded]:
            warn(f"Values of {listing(rounded)} were rounded to float32. Pass NumPy float64 to keep them exactly.")
        typed = {name: column for name, column in sorted(self._columns.items()) if column.dtype is not None}
        return Schema({name: column.feature(column.count < self.records) for name, column in typed.items()})


def _encoding(dtype: np.dtype) -> str:
    """The lists that any reader knows, where they lose nothing."""
    if dtype.kind in "OSUT":
        return "bytes_list"
    if dtype.kind in "biu":
        return "int64_list"
    if dtype.name in ("float16", "bfloat16", "float32"):
        return "float_list"
    if dtype.name in ("float64", "complex64", "complex128"):
        return "raw"
    raise ValueError(f"cannot store {dtype}. Convert it to numbers or strings.")


def _as_array(value: Any) -> tuple[np.ndarray, bool]:
    """Also tells whether the value has a dtype of its own, which Python's numbers have not."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise ValueError("cannot store a ragged or sparse tensor. Store its values and lengths as two features.")
    if isinstance(value, bytes | bytearray):
        return np.array(bytes(value), object), True
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "OSUT":
        return array, True
    # An object array keeps the trailing zeros of bytes, and integers of any size.
    items = np.array(value.numpy() if isinstance(value, tf.Tensor) else value, object)
    if items.size and all(isinstance(item, str | bytes) for item in items.flat):
        return items, True
    if not all(isinstance(item, int | float | complex | np.number | np.bool_) for item in items.flat):
        raise ValueError(f"expected numbers or strings in a rectangular array, but found {value!r:.80}.")
    if all(type(item) is int for item in items.flat):
        return items.astype(np.uint64 if items.max(initial=0) >= 2**63 else np.int64), False
    return np.array(value), not any(type(item) is float for item in items.flat)


class _Column:
    def __init__(self) -> None:
        self.dtype: np.dtype | None = None
        self.shape: tuple[int | None, ...] | None = None
        self.count = 0
        self.is_rounded = False
        self._has_negatives = False

    def write(self, value: Any, feature: tf.train.Feature) -> None:
        array, has_dtype = _as_array(value)
        self._note_shape(array.shape)
        if not array.size and not has_dtype:
            return
        dtype = self._note_dtype(array, has_dtype)
        self.count += 1
        match _encoding(dtype):
            case "bytes_list":
                feature.bytes_list.value.extend(v.encode() if isinstance(v, str) else bytes(v) for v in array.flat)
            case "int64_list":
                feature.int64_list.value.extend(array.astype(np.int64).ravel().tolist())
            case "float_list":
                with np.errstate(over="ignore"):
                    stored = array.astype(np.float32)
                self.is_rounded |= bool(((stored != array) & (array == array)).any())
                feature.float_list.value.extend(stored.ravel().tolist())
            case _:
                self.is_rounded |= array.dtype.kind in "iu" and array.astype(dtype).tolist() != array.tolist()
                feature.bytes_list.value.append(array.astype(dtype.newbyteorder("<")).tobytes())

    def _note_shape(self, shape: tuple[int, ...]) -> None:
        known = shape if self.shape is None else self.shape
        if shape == (0,) and known:
            shape = (0, *known[1:])  # type: ignore[arg-type]
        if len(shape) != len(known) or shape[1:] != known[1:] or 0 in shape[1:]:
            raise ValueError(f"shape {shape} does not fit the earlier {known}. Only the first size may vary or be 0.")
        self.shape = shape if not shape or 0 < shape[0] == known[0] else (None, *shape[1:])

    def _note_dtype(self, array: np.ndarray, has_dtype: bool) -> np.dtype:
        dtype = np.dtype(np.float32) if array.dtype == np.float64 and not has_dtype else array.dtype.newbyteorder("=")
        known = dtype if self.dtype is None else self.dtype
        old, new = _encoding(known), _encoding(dtype)
        self._has_negatives |= dtype.kind == "i" and bool((array < 0).any())
        if old == new == "int64_list":
            is_unsigned = np.uint64 in (known, dtype)
            if is_unsigned and self._has_negatives:
                raise ValueError("no integer type holds both uint64 and negative values.")
            known = np.dtype(np.uint64) if is_unsigned else np.promote_types(known, dtype)
        elif old in ("float_list", "raw") and new != "bytes_list" and (dtype.kind != "c" or dtype == known):
            known = np.dtype(np.float32) if old == "float_list" and dtype != known else known
        elif old != new or known != dtype:
            found, earlier = ("strings" if kind == np.object_ else kind.name for kind in (dtype, known))
            raise ValueError(f"found {found}, but earlier records had {earlier}. Give all records one type.")
        self.dtype = known
        return known

    def feature(self, has_gaps: bool) -> Any:
        assert self.dtype is not None and self.shape is not None
        encoding = _encoding(self.dtype)
        dtype = tf.string if encoding == "bytes_list" else tf.as_dtype(self.dtype)
        if dtype != LIST_ENCODINGS.get(encoding):
            return Tensor(dtype, self.shape, encoding, default_value=0 if has_gaps else None)
        if None in self.shape or (has_gaps and self.shape):
            return tf.io.FixedLenSequenceFeature(self.shape[1:], dtype, allow_missing=True)
        return tf.io.FixedLenFeature(self.shape, dtype, (b"" if dtype == tf.string else 0) if has_gaps else None)
