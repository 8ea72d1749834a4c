"""The spec that makes one feature fit for a model."""

import itertools
import math

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from keras_dsops.features.headers import has_16_bits
from keras_dsops.features.tensor import is_tensor_proto
from keras_dsops.suggesting.call import Call, Code, code

_VALUES_LOOKED_AT = 64
_USUAL_SIDE = 224
_WIDEST = 1024


def _first_values(call: Call, name: str) -> list[bytes]:
    return [value for value, _ in itertools.islice(call.evidence.stored_bytes(name), _VALUES_LOOKED_AT)]


def image_spec(call: Call, name: str) -> Code:
    heights, widths = call.sample[name].heights, call.sample[name].widths
    height, width = (sides.percentile(50) if sides.counts else _USUAL_SIDE for sides in (heights, widths))
    if heights.varies or widths.varies or max(height, width) > _WIDEST:
        height = width = min(math.isqrt(height * width), _USUAL_SIDE)
        spans = [f"{sides.percentile(0)} to {sides.percentile(100)}" for sides in (heights, widths)]
        call.notes.append(
            f"{name!r} is {spans[0]} high and {spans[1]} wide, and is stretched to {height}. "
            '`resize="crop"` or `"pad"` keeps its proportions.'
        )
    is_deep = bool(tf.reduce_any(has_16_bits(tf.constant(_first_values(call, name), tf.string))))
    return code("Image", height if height == width else (height, width), dtype="float32" if is_deep else None)


def serialized_tensor(call: Call, name: str) -> tuple[str, tuple[int | None, ...]] | None:
    """The dtype and shape, if that is what its strings hold."""
    values = _first_values(call, name) if call.sample[name].dtype == "string" and call.sample[name].is_scalar else []
    if not (values and all(map(is_tensor_proto, values))):
        return None
    protos = list(map(tensor_pb2.TensorProto.FromString, values))
    shapes = {tuple(side.size for side in proto.tensor_shape.dim) for proto in protos}
    if len({shape[1:] for shape in shapes}) > 1 or len({proto.dtype for proto in protos}) > 1:
        return None
    shape = min(shapes)
    varies = len(shapes) > 1 or (shape and protos[0].tensor_content and call.sample[name].string_sizes.varies)
    return tf.as_dtype(protos[0].dtype).name, (None, *shape[1:]) if varies else shape


def padded_spec(call: Call, name: str, of: Code | None = None) -> Code:
    """A static width, so that XLA compiles once."""
    (_, usage), lengths = call.evidence.survey.main_usage(name), call.sample[name].lengths
    is_feature_list, stored = call.evidence.survey.is_list(name), call.evidence.stored.get(name)
    step = usage.most if is_feature_list else math.prod(getattr(stored, "step_shape", getattr(stored, "shape", ())))
    is_counted = call.evidence.is_exact and not is_feature_list and usage.most > 1
    longest = (usage.most if is_counted else lengths.percentile(100)) // step
    if longest <= _WIDEST and call.is_alone and (is_counted or call.is_whole):
        return code("Padded", longest, of=of)
    call.notes.append(f"{name!r} is cut to {min(longest, _WIDEST)} values. A `Bucket` would keep them all.")
    return code("Padded", min(longest, _WIDEST), truncate=True, of=of)
