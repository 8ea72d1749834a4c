"""Dtypes, without TensorFlow. A spec holds the name that TensorFlow uses, and a `Feature` NumPy's dtype."""

from typing import Any

import numpy as np

STRING = np.dtype(object)

_AS_IN_TENSORFLOW = {"string": STRING, "float": np.float32, float: np.float32}
# TensorFlow gives a quantized type to NumPy as a structure of one field.
_QUANTIZED = {f"q{name}": np.dtype([(f"q{name}", name)]) for name in ("int8", "uint8", "int16", "uint16", "int32")}


def numpy_dtype(dtype: Any) -> np.dtype:
    """From a name, or a dtype of NumPy or TensorFlow. Strings are objects."""
    if dtype is None:  # NumPy would take that for float64.
        raise TypeError("Expected a dtype, such as 'float32'. Received: None")
    given: Any = (_AS_IN_TENSORFLOW | _QUANTIZED).get(dtype, dtype) if isinstance(dtype, str | type) else dtype
    if isinstance(given, str) and given not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  # It teaches NumPy names such as "bfloat16", but is slow to import.
    found = np.dtype(getattr(given, "as_numpy_dtype", given))
    if found in _QUANTIZED.values():
        return found
    if found.kind in "mM" or found.type is np.void:
        raise TypeError(f"Expected a dtype of numbers or strings. Received: {dtype!r}")
    return STRING if found.kind in "OSUT" else np.dtype(found.type)


def dtype_name(dtype: Any) -> str:
    found = numpy_dtype(dtype)
    if found.names:
        return found.names[0]
    return "string" if found == STRING else found.name


def is_floating(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # NumPy does not know that bfloat16 is one.


def item_bytes(dtype: np.dtype) -> int:
    """A string counts as 0."""
    return 0 if dtype == STRING else dtype.itemsize


def can_hold(dtype: np.dtype, number: float) -> bool:
    """A float type is allowed to round."""
    if dtype.kind == "b":
        return number in (0, 1)
    return dtype.kind not in "iu" or (np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number))
