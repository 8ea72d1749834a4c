"""One record's value of a feature, as an array."""

import decimal
import reprlib
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.writing.nesting import MAX_DEPTH, is_nested_list
from keras_dsops.writing.rounding import as_float64
from keras_dsops.writing.times import TIME_TYPES, as_times

_INTEGERS = (int, np.integer, np.bool_)
_FLOATS = (float, np.floating, decimal.Decimal)


def as_array(value: Any, float_dtype: str | None, is_among_floats: bool) -> np.ndarray:
    """Strings are objects, and so is an empty list, which tells no dtype."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise ValueError("cannot store a ragged or sparse tensor. Store its values and lengths as two features.")
    if isinstance(value, bytes | bytearray):
        return np.array(bytes(value), object)
    if isinstance(value, np.ma.MaskedArray) and value.ndim:
        value = _unmasked(value)
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "OSUT":
        return array
    value = _as_lists(value.numpy() if isinstance(value, tf.Tensor) else value)
    items = np.array(value, object)  # It keeps the trailing zeros of bytes, and integers of any size.
    if items.ndim > MAX_DEPTH:
        raise ValueError(f"it has lists over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")
    kinds = set(map(type, items.flat))

    def are_all(*types: Any) -> bool:
        return all(issubclass(kind, types) for kind in kinds)

    if are_all(str, bytes):
        return items
    if are_all(*TIME_TYPES):
        return as_times(items)
    if type(None) in kinds:
        if not (is_among_floats or any(issubclass(kind, _FLOATS) for kind in kinds)):
            raise ValueError(
                "a list has a null, or an item that lacks this field. A record cannot hold that, except as NaN among "
                "floats. Drop or fill those."
            )
        filled = np.array([np.nan if item is None else item for item in items.flat], object)
        return as_array(filled.reshape(items.shape), float_dtype, True)
    if not are_all(*_INTEGERS, *_FLOATS, complex, np.number) or np.timedelta64 in kinds:
        raise ValueError(
            f"expected numbers or strings in a rectangular array, but found {reprlib.repr(value)}. Convert it."
        )
    if kinds != {int}:
        array = np.array(value.tolist() if isinstance(value, np.ndarray) else value)
        # NumPy's float64 may have rounded integers: those beside floats, or signed ones beside unsigned ones.
        if kinds == {float} or array.dtype not in (np.float64, object):
            return array
    if are_all(*_INTEGERS):
        integers = items if kinds == {int} else np.array(list(map(int, items.flat)), object).reshape(items.shape)
        return integers.astype(np.uint64 if integers.max() >= 2**63 else np.int64)
    return as_float64(items, float_dtype)


def _unmasked(values: np.ma.MaskedArray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.filled(np.nan)
    if np.ma.is_masked(values):
        raise ValueError("a record cannot hold a list with masked values. Drop or fill those.")
    return values.data


def _as_lists(value: Any) -> Any:
    """Of arrays within a list, NumPy would drop the masks, and make integers of the times."""
    if isinstance(value, np.ma.MaskedArray):
        return _as_lists(_unmasked(value)) if value.ndim else None
    is_times = isinstance(value, np.ndarray) and value.dtype.kind in "mM" and value.ndim
    return list(map(_as_lists, value)) if is_times or is_nested_list(value) else value
