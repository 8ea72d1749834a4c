"""What a serialized tensor declares, found without making the tensor.

One may store fewer values than its shape has, and TensorFlow repeats the last. So a few bytes can stand for gigabytes.
"""

import math
import re
from typing import NamedTuple

MAX_FILLED_BYTES = 2**22  # It is low because a whole batch is padded to its longest tensor.
MAX_FILLED_BYTES_TOGETHER = 2**28
STRING_BYTES = 24  # What TensorFlow takes for a string, beside its characters.

_MOST_DIMENSIONS = 254  # As in TensorFlow.
# By their numbers in TensorFlow's `DataType`, which start at 1.
_DTYPES = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16 quint16
    uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz
    float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2
""".split()  # noqa: SIM905


class Declared(NamedTuple):
    """`filled_bytes` is the memory that it takes if it is filled by repeating a value, and else 0."""

    dtype: str
    shape: tuple[int, ...]
    filled_bytes: int

    @property
    def is_too_large(self) -> bool:
        return self.filled_bytes > MAX_FILLED_BYTES


def declared_by(serialized: bytes) -> Declared | None:
    """`None` if it is no tensor. The graph that decodes tensors has the same rules."""
    from google.protobuf.message import DecodeError

    from keras_dsops.records.protos import TensorHead

    try:
        tensor = TensorHead.FromString(serialized)
    except DecodeError:
        return None
    dims = tensor.shape.dims
    if not 1 <= tensor.dtype <= len(_DTYPES) or len(dims) > _MOST_DIMENSIONS or any(dim.size < 0 for dim in dims):
        return None
    dtype, shape = _DTYPES[tensor.dtype - 1], tuple(dim.size for dim in dims)
    count = max((math.prod(shape), *shape[:1]))  # Steps of no values still count, since a batch is padded to them.
    # A stored value takes at least a byte. Only a string can be repeated into much more than that allows.
    is_filled = count > len(serialized) or (dtype == "string" and 0 < len(tensor.strings) < count)
    value_bytes = STRING_BYTES + len(serialized) if dtype == "string" else _bytes_of(dtype)
    return Declared(dtype, shape, count * value_bytes * is_filled)


def _bytes_of(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
