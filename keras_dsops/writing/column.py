"""The values of one feature, as they are written."""

import decimal
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_dsops.features.tensor import LIST_ENCODINGS, Tensor
from keras_dsops.kernels.layouts import BYTES, FLOAT, INT64
from keras_dsops.writing.times import TIME_TYPES, as_numpy_time, microseconds

_INT64, _FLOAT32, _OBJECT = map(np.dtype, (np.int64, np.float32, object))
_LONGEST_VARINT = 10


class EncodedValues(NamedTuple):
    """Some records' values end to end, as `kernels.writer.write_frames` takes them."""

    kind: int
    values: np.ndarray
    sizes: np.ndarray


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


def _unmasked(values: np.ma.MaskedArray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.filled(np.nan)
    if np.ma.is_masked(values):
        raise ValueError("a record cannot hold a list with masked values. Drop or fill those.")
    return values.data


def _as_array(value: Any) -> tuple[np.ndarray, bool]:
    """Also tells whether the value has a dtype of its own, which Python's numbers have not."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise ValueError("cannot store a ragged or sparse tensor. Store its values and lengths as two features.")
    if isinstance(value, bytes | bytearray):
        return np.array(bytes(value), object), True
    if isinstance(value, np.ma.MaskedArray) and value.ndim:
        value = _unmasked(value)
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "OSUT":
        return array, True
    # An object array keeps the trailing zeros of bytes, and integers of any size.
    items = np.array(value.numpy() if isinstance(value, tf.Tensor) else value, object)
    if items.size and all(isinstance(item, str | bytes) for item in items.flat):
        return items, True
    if items.size and all(isinstance(item, TIME_TYPES) for item in items.flat):
        return np.reshape([as_numpy_time(item) for item in items.flat], items.shape), True
    if items.size and all(isinstance(item, decimal.Decimal) for item in items.flat):
        return items.astype(np.float64), True
    if not all(isinstance(item, int | float | complex | np.number | np.bool_) for item in items.flat):
        raise ValueError(f"expected numbers or strings in a rectangular array, but found {value!r:.80}. Convert it.")
    if all(type(item) is int for item in items.flat):
        return items.astype(np.uint64 if items.max(initial=0) >= 2**63 else np.int64), False
    return np.array(value), not any(type(item) is float for item in items.flat)


class ColumnEncoder:
    """Encodes the values of one feature, and works out the spec that restores them."""

    def __init__(self, float_dtype: str | None) -> None:
        self.dtype: np.dtype | None = None
        self.shape: tuple[int | None, ...] | None = None
        self.count = 0
        self.is_rounded = self.has_lost_nanoseconds = False
        self._float_dtype, self._has_negatives = float_dtype, False

    def write(self, value: Any, feature: tf.train.Feature) -> None:
        if self._write_like_earlier(value, feature):
            self.count += 1
            return
        array, has_dtype = _as_array(value)
        if value is np.ma.masked or (array.dtype.kind in "mM" and not array.ndim and np.isnat(array)):
            return
        has_dtype |= self._float_dtype is not None and array.dtype.kind == "f"
        array = self._converted(array)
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
                feature.float_list.value.extend(self._stored_as(_FLOAT32, array).ravel().tolist())
            case _:
                feature.bytes_list.value.append(self._stored_as(dtype, array).tobytes())

    def _stored_as(self, dtype: np.dtype, array: np.ndarray) -> np.ndarray:
        """Notes any rounding, as when earlier records had a narrower type."""
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.asarray(array, dtype.newbyteorder("<"), order="C")
            if stored.dtype != array.dtype:
                self.is_rounded |= bool(((stored.real.astype(array.real.dtype) != array.real) & (array == array)).any())
        return stored

    def _converted(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind in "mM":
            array, is_rounded = microseconds(array)
            self.has_lost_nanoseconds |= is_rounded
        elif self._float_dtype == "float32" and array.dtype.name == "float64":
            with np.errstate(over="ignore"):
                array, exact = array.astype(np.float32), array
            if (too_large := exact[np.isinf(array) & np.isfinite(exact)]).size:
                raise ValueError(f"float32 cannot hold {too_large[0]}. Keep float64, or scale the values.")
        return array

    def _write_like_earlier(self, value: Any, feature: tf.train.Feature) -> bool:
        """The commonest values need no NumPy, if they change nothing of the dtype and shape so far."""
        kind, dtype = type(value), self.dtype
        if kind is list and value and self.shape in ((None,), (len(value),)):
            kinds, values = set(map(type, value)), value
            kind = kinds.pop() if len(kinds) == 1 else list
        elif self.shape == ():
            values = [value]
        else:
            return False
        if kind in (int, np.int64) and dtype is _INT64 and (low := min(values)) >= -(2**63) and max(values) < 2**63:
            self._has_negatives |= low < 0
            feature.int64_list.value.extend(values)
        elif kind in (float, np.float32) and dtype is _FLOAT32 and all(abs(v) < 1e38 for v in values):
            if (
                kind is float
                and not (self.is_rounded or self._float_dtype == "float32")
                and _as_float32(values) != values
            ):
                return False
            feature.float_list.value.extend(values)
        elif kind in (bytes, str) and dtype is _OBJECT:
            feature.bytes_list.value.extend(values if kind is bytes else map(str.encode, values))
        else:
            return False
        return True

    def encode_numbers(self, rows: np.ndarray) -> EncodedValues:
        """Many records' values at once. There is at least one number in each that is not missing."""
        from keras_dsops.kernels import writer

        if rows.ndim == 1 and (is_missing := np.isnat(rows) if rows.dtype.kind in "mM" else np.ma.getmask(rows)).any():
            sizes = np.full(len(rows), -1)
            if is_missing.all():
                return EncodedValues(BYTES, np.zeros(0, np.uint8), sizes)
            present = self.encode_numbers(np.asarray(rows)[~is_missing])
            sizes[~is_missing] = present.sizes
            return present._replace(sizes=sizes)
        rows = self._converted(np.asarray(rows))
        self._note_shape(rows.shape[1:])
        dtype, flat = self._note_dtype(rows, True), rows.reshape(len(rows), -1)
        self.count += len(rows)
        if _encoding(dtype) == "int64_list":
            values, sizes = np.empty(flat.size * _LONGEST_VARINT, np.uint8), np.empty(len(rows), np.int64)
            return EncodedValues(
                INT64, values[: writer.pack_ints(np.ascontiguousarray(flat, np.int64), values, sizes)], sizes
            )
        kind, stored_dtype = (BYTES, dtype) if _encoding(dtype) == "raw" else (FLOAT, _FLOAT32)
        stored = self._stored_as(stored_dtype, flat).view(np.uint8)
        return EncodedValues(kind, stored.ravel(), np.full(len(rows), stored.shape[1]))

    def encode_strings(self, strings: Sequence[str | bytes | None]) -> EncodedValues:
        """One for each record, or `None`."""
        present = [value.encode() if isinstance(value, str) else value for value in strings if value is not None]
        sizes = np.full(len(strings), -1)
        sizes[[value is not None for value in strings]] = list(map(len, present))
        if present:
            self._note_shape(())
            self._note_dtype(np.array(b"", object), True)
            self.count += len(present)
        return EncodedValues(BYTES, np.frombuffer(b"".join(present), np.uint8), sizes)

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
            raise ValueError(
                f"found {found}, but earlier records had {earlier}. Give all records one type. If pandas reads them in "
                "chunks, pass it a `dtype`, such as 'Int64' or 'string', since it makes floats of a column with gaps."
            )
        self.dtype = known = np.dtype(known.type)  # NumPy's one object for it, which can be compared quickly.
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


def _as_float32(values: list[float]) -> list[float]:
    return list(struct.unpack(form := f"{len(values)}f", struct.pack(form, *values)))
