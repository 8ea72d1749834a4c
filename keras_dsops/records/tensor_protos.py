"""What a serialized tensor declares, found without making the tensor.

One may store fewer values than its shape has, and TensorFlow repeats the last. So a few bytes can stand for gigabytes.
"""

import math
from typing import NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import resource_handle_pb2, tensor_pb2

MAX_FILLED_BYTES = 2**22  # It is low because a whole batch is padded to its longest tensor.
MAX_FILLED_BYTES_TOGETHER = 2**28
STRING_BYTES = 24  # What TensorFlow takes for a string, beside its characters.

_MOST_DIMENSIONS = 254  # As in TensorFlow.
# It has the first two fields of a tensor and no others, so that parsing does not unpack the values.
_Head = resource_handle_pb2.ResourceHandleProto.DtypeAndShape


class Declared(NamedTuple):
    """`filled_bytes` is the memory that it takes if it is filled by repeating a value, and else 0."""

    dtype: tf.DType
    shape: tuple[int, ...]
    filled_bytes: int

    @property
    def is_too_large(self) -> bool:
        return self.filled_bytes > MAX_FILLED_BYTES


def declared_by(serialized: bytes) -> Declared | None:
    """`None` if it is no tensor. `features/serialized.py` has the same rules in graph ops."""
    try:
        head = _Head.FromString(serialized)
        dtype, dims = tf.as_dtype(head.dtype), head.shape.dim
        strings = len(tensor_pb2.TensorProto.FromString(serialized).string_val) if dtype == tf.string else 0
    except (DecodeError, TypeError):
        return None
    if len(dims) > _MOST_DIMENSIONS or any(dim.size < 0 for dim in dims):
        return None
    shape = tuple(dim.size for dim in dims)
    count = max((math.prod(shape), *shape[:1]))  # Steps of no values still count, since a batch is padded to them.
    # A stored value takes at least a byte. Only a string can be repeated into much more than that allows.
    is_filled = count > len(serialized) or 0 < strings < count
    value_bytes = STRING_BYTES + len(serialized) if dtype == tf.string else dtype.size
    return Declared(dtype, shape, count * value_bytes * is_filled)
