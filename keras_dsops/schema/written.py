"""Stored values as the writer was given them, for showing them without a parse."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.schema.features.tensor import Tensor


def as_written(
    spec: Any, stored_dtype: str, counts: np.ndarray, values: Any
) -> tuple[str, np.ndarray, np.ndarray] | None:
    """The dtype, each record's count and all values; `None` if the stored schema adds nothing, or does not fit them."""
    if not isinstance(spec, Tensor) or spec.dtype == "string" or tf.as_dtype(spec.dtype).is_complex:
        return None
    dtype = np.dtype(tf.as_dtype(spec.dtype).as_numpy_dtype)
    if (spec.encoding, stored_dtype) in (("int64_list", "int64"), ("float_list", "float32")):
        return spec.dtype, counts, values.view(dtype) if dtype == np.uint64 else values
    if (spec.encoding, stored_dtype) != ("raw", "string") or counts.max(initial=0) > 1:
        return None
    sizes = np.fromiter(map(len, values), np.int64)
    if np.any(sizes % (dtype.itemsize * spec.step_size)):
        return None
    own_counts = counts.copy()
    own_counts[counts > 0] = sizes // dtype.itemsize
    return spec.dtype, own_counts, np.frombuffer(b"".join(values), dtype)


def widened(numbers: np.ndarray) -> np.ndarray:
    """In a type that sums and JSON can take. That may be eight times as large, so widen a part at a time."""
    if numbers.dtype in (np.uint64, np.float32):
        return numbers
    return numbers.astype(np.int64 if numbers.dtype.kind in "biu" else float, copy=False)
