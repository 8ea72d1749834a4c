"""The spec that makes one feature fit for a model."""

import itertools
import math

import tensorflow as tf

from keras_dsops.features.headers import has_16_bits
from keras_dsops.features.tensor import is_tensor_proto
from keras_dsops.records.tensor_protos import declared_by
from keras_dsops.suggesting.call import Call, Code, code

_VALUES_LOOKED_AT = 64
_BYTES_LOOKED_AT = 2**26
_USUAL_SIDE = 224
_WIDEST = 1024


def _first_values(call: Call, name: str) -> list[bytes]:
    values = list[bytes]()
    for value, _ in itertools.islice(call.evidence.stored_bytes(name), _VALUES_LOOKED_AT):
        values.append(value)
        if sum(map(len, values)) > _BYTES_LOOKED_AT:
            break
    return values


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
    declared = [each for each in map(declared_by, values) if each and not each.is_too_large]
    shapes = {each.shape for each in declared}
    if len(declared) < len(values) or len({(each.dtype, each.shape[1:]) for each in declared}) > 1:
        return None
    # If all that were looked at have one length, another length in the sample suggests another shape.
    shape, has_one_length = min(shapes), len(set(map(len, values))) == 1
    varies = len(shapes) > 1 or (shape and has_one_length and call.sample[name].string_sizes.varies)
    return declared[0].dtype.name, (None, *shape[1:]) if varies else shape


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
