"""A call of `parsed_tfrecords` as it is being put together.

MERGED: The spec that makes one feature fit for a model.
"""

import dataclasses
import itertools
import math
import re
from typing import Any

from keras_dsops.records.tensor_protos import declared_by
from keras_dsops.schema.headers import has_16_bits
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.schema.serialized import is_tensor_proto
from keras_dsops.tools.feature_stats import Summary

_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "index", "idx", "path", "filename", "url"}


class Code(str):
    """Python code. Any other string is quoted."""

    def __repr__(self) -> str:
        return str(self)


def code(name: str, *arguments: Any, **keywords: Any) -> Code:
    """A call of a public name, without the keywords that are `None`."""
    named = (f"{keyword}={value!r}" for keyword, value in keywords.items() if value is not None)
    return Code(f"keras_dsops.{name}({', '.join([*map(repr, arguments), *named])})")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def is_id(name: str) -> bool:
    return not _ID_WORDS.isdisjoint(words_in(name)[-1:])


@dataclasses.dataclass
class Call:
    """What is known of the data, and the arguments so far.

    Attributes:
        files: The first argument.
        evidence: Says which features are missing, and in the whole data if that is surveyed.
        sample: The values of the features that nothing has used yet.
        is_whole: Whether the sample is all of the data.
        is_alone: Whether there is no other split, which might hold longer lists.
        numbers_classes: Whether classes get their numbers from this data, which other data must then share.
        notes: What is guessed or left out, for the user.
    """

    files: str | list[str]
    inference: SchemaInference
    sample: dict[str, Summary]
    is_whole: bool
    is_alone: bool
    features: dict[str, Code] = dataclasses.field(default_factory=dict)
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    numbers_classes: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)

    def has_gaps(self, name: str) -> bool:
        return self.inference.feature_counts.missing(name) > 0

    def varies(self, name: str) -> bool:
        """Whether it is read as a list of any length."""
        feature_counts, summary = self.inference.feature_counts, self.sample[name]
        usage = feature_counts.main_usage(name)[1]
        is_optional_list = self.has_gaps(name) and not summary.is_scalar
        return feature_counts.is_list(name) or usage.fewest < usage.most or summary.lengths.varies or is_optional_list

    def varies_twice(self, name: str) -> bool:
        """Whether it is a feature list whose steps vary in size, which `Padded` cannot fix."""
        usage = self.inference.feature_counts.main_usage(name)[1]
        return self.inference.feature_counts.is_list(name) and usage.fewest < usage.most

    def text(self, files: str | list[str] | None = None, features: Code | None = None, **more: Any) -> str:
        order = ["inputs", "label", "sample_weight", "where", "transform"]
        keywords = {name: self.keywords.get(name) for name in order} | more
        specs: list[Any] = [features or self.features] * bool(features or self.features)
        if not features and len(self.features) > 2 and len(set(self.features.values())) == 1:
            specs = [Code(f"dict.fromkeys({list(self.features)}, {next(iter(self.features.values()))})")]
        return str(code("parsed_tfrecords", files or self.files, *specs, **keywords))


_VALUES_LOOKED_AT = 64
_BYTES_LOOKED_AT = 2**26
_USUAL_SIDE = 224
_WIDEST = 1024


def _first_values(call: Call, name: str) -> list[bytes]:
    values = list[bytes]()
    for value, _ in itertools.islice(call.inference.stored_bytes(name), _VALUES_LOOKED_AT):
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
    is_deep = any(map(has_16_bits, _first_values(call, name)))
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
    return declared[0].dtype, (None, *shape[1:]) if varies else shape


def padded_spec(call: Call, name: str, of: Code | None = None) -> Code:
    """A static width, so that XLA compiles once."""
    (_, usage), lengths = call.inference.feature_counts.main_usage(name), call.sample[name].lengths
    is_feature_list, stored = call.inference.feature_counts.is_list(name), call.inference.stored_spec(name)
    step = usage.most if is_feature_list else math.prod(getattr(stored, "step_shape", getattr(stored, "shape", ())))
    is_counted = call.inference.is_exact and not is_feature_list and usage.most > 1
    longest = (usage.most if is_counted else lengths.percentile(100)) // step
    if longest <= _WIDEST and call.is_alone and (is_counted or call.is_whole):
        return code("Padded", longest, of=of)
    call.notes.append(f"{name!r} is cut to {min(longest, _WIDEST)} values. A `Bucket` would keep them all.")
    return code("Padded", min(longest, _WIDEST), truncate=True, of=of)
