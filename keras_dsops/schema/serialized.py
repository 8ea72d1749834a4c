"""Reads and writes what `tf.io.serialize_tensor` gives, without TensorFlow."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from keras_dsops.records.tensor_protos import MAX_FILLED_BYTES_TOGETHER
from keras_dsops.schema.dtypes import STRING, dtype_name

ADVICE = "Write all of the values, as `tf.io.serialize_tensor` does"

_MOST_BYTES_PARSED = 2**24
# The parts of `TensorProto` and its shape: for each field, its number, its type, and whether it repeats.
Messages = dict[str, dict[str, tuple[int, str, bool]]]
_MESSAGES: Messages = {
    "Tensor": {
        "dtype": (1, "int32", False),
        "shape": (2, "Shape", False),
        "version": (3, "int32", False),
        "content": (4, "bytes", False),
        "floats": (5, "float", True),
        "doubles": (6, "double", True),
        "ints": (7, "int32", True),
        "strings": (8, "bytes", True),
        "float_pairs": (9, "float", True),
        "int64s": (10, "int64", True),
        "bools": (11, "bool", True),
        "double_pairs": (12, "double", True),
        "bits": (13, "int32", True),
        "uint32s": (16, "uint32", True),
        "uint64s": (17, "uint64", True),
    },
    "Shape": {"dims": (2, "Dim", True), "has_unknown_rank": (3, "bool", False)},
    "Dim": {"size": (1, "int64", False), "name": (2, "bytes", False)},
}
# For each dtype: its number, the field that has its values if `content` does not, and the type that those are bits of.
_LAYOUTS = {
    "float32": (1, "floats", "float32"),
    "float64": (2, "doubles", "float64"),
    "int32": (3, "ints", "int32"),
    "uint8": (4, "ints", "uint8"),
    "int16": (5, "ints", "int16"),
    "int8": (6, "ints", "int8"),
    "string": (7, "strings", "object"),
    "complex64": (8, "float_pairs", "float32"),
    "int64": (9, "int64s", "int64"),
    "bool": (10, "bools", "bool"),
    "bfloat16": (14, "bits", "uint16"),
    "uint16": (17, "ints", "uint16"),
    "complex128": (18, "double_pairs", "float64"),
    "float16": (19, "bits", "uint16"),
    "uint32": (22, "uint32s", "uint32"),
    "uint64": (23, "uint64s", "uint64"),
    "float8_e5m2": (24, "bits", "uint8"),
    "float8_e4m3fn": (25, "bits", "uint8"),
}
SERIALIZABLE = tuple(_LAYOUTS)


def described(messages: Messages) -> Any:
    """As a `FileDescriptorProto`."""
    file = descriptor_pb2.FileDescriptorProto(name="tensor", syntax="proto3")
    for message, fields in messages.items():
        own = file.message_type.add(name=message)
        for name, (number, kind, repeats) in fields.items():
            typed = {"type_name": kind} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            own.field.add(name=name, number=number, label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL", **typed)
    return file


@functools.cache
def _tensor_class() -> Any:
    return message_factory.GetMessages([described(_MESSAGES)])["Tensor"]


def is_tensor_proto(value: bytes) -> bool:
    """Random bytes hardly ever come back unchanged from a round trip that drops unknown fields."""
    if len(value) > _MOST_BYTES_PARSED:  # Parsing could take many times its size, so its first three tags must do.
        return value[0:5:2] == b"\x08\x12\x12"  # The dtype, the shape and its first size.
    try:
        tensor = _tensor_class().FromString(value)
    except DecodeError:
        return False
    tensor.DiscardUnknownFields()
    return bool(tensor.dtype) and tensor.HasField("shape") and tensor.SerializeToString() == value


def serialize(array: np.ndarray) -> bytes:
    """An array of numbers."""
    number, shape = _LAYOUTS[array.dtype.name][0], {"dims": [{"size": size} for size in array.shape]}
    return _tensor_class()(dtype=number, shape=shape, content=array.tobytes()).SerializeToString()


def parse(value: bytes, dtype: np.dtype) -> np.ndarray | None:
    """`None` if TensorFlow would refuse it. Check its dtype and size first, with `declared_by`."""
    try:
        tensor = _tensor_class().FromString(value)
        shape = [dim.size for dim in tensor.shape.dims]
        values = _flat_values(tensor, dtype, math.prod(shape))
        return None if tensor.shape.has_unknown_rank else values.reshape(shape)
    except (DecodeError, ValueError):
        return None


def _flat_values(tensor: Any, dtype: np.dtype, count: int) -> np.ndarray:
    if count and (content := tensor.content):
        if dtype.kind == "b" and max(content) > 1:
            raise ValueError("A bool must be 0 or 1.")
        return _packed_strings(content, count) if dtype == STRING else np.frombuffer(content, dtype)
    _, field, stored_dtype = _LAYOUTS[dtype_name(dtype)]
    listed = getattr(tensor, field)
    values = np.fromiter(listed, np.int32 if field in ("ints", "bits") else stored_dtype, len(listed))
    values = values.astype(stored_dtype).view(dtype)[:count]
    if not len(values):
        return np.full(count, b"" if dtype == STRING else 0, dtype)
    return np.concatenate([values, values[-1:].repeat(count - len(values))])  # The last value fills the rest.


def _packed_strings(content: bytes, count: int) -> np.ndarray:
    """First come all of their lengths as varints, and then all of their bytes."""
    lengths, length, shift = list[int](), 0, 0
    for start, byte in enumerate(content, 1):  # noqa: B007
        length, shift = length | (byte & 127) << shift, min(shift + 7, 35)
        if byte < 128:
            lengths.append(length)
            length = shift = 0
        if len(lengths) == count:
            break
    bounds = list(itertools.accumulate(lengths, initial=start))
    if bounds[-1] != len(content):
        raise ValueError("The lengths do not add up.")
    return np.array([content[begin:end] for begin, end in itertools.pairwise(bounds)], object)


def too_much_together(name: str) -> str:
    return (
        f"Feature {name!r} has many serialized tensors that repeat one value. Those that are read together take over "
        f"{MAX_FILLED_BYTES_TOGETHER:,} bytes, which is the limit. {ADVICE}."
    )
