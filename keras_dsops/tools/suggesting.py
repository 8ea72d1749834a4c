"""Guesses a call of `parsed_tfrecords` that trains on some data, and says what it guesses or leaves out."""

import collections
import dataclasses
import itertools
import math
import re
from typing import Any

from keras_dsops.images.headers import has_16_bits
from keras_dsops.messages import listing, suggest
from keras_dsops.records.feature_counts import FeatureCounts, list_title
from keras_dsops.records.tensor_protos import declared_by
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.schema.serialized import is_tensor_proto
from keras_dsops.tools.feature_stats import Summary, gather_stats

_SAMPLE_BYTES = 2**24
_FILES_SAMPLED = 32
_VALUES_LOOKED_AT = 64
_BYTES_LOOKED_AT = 2**26
_USUAL_SIDE = 224
_WIDEST = 1024
_MOST_NAMES_SPELLED = 15
_MOST_CATEGORIES = 1000
_MOST_CLASSES = 100
_EXACT_IN_FLOAT32 = 2**24

_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "index", "idx", "path", "filename", "url"}
_LABEL_WORDS = ("label", "labels", "target", "targets", "class", "response", "outcome", "clicked", "species")
_MASK_WORDS = {"mask", "segmentation", "trimap"}
_STORAGE_WORDS = {"height", "width", "depth", "channels", "format", "colorspace", "shape", "split"}
_SIDES = ("xmin", "ymin", "xmax", "ymax")
_CLASH = "names both a context feature and a feature list, so that a `Schema` must say which is meant"
_STRINGS = "strings, which `ClassLabel`, `dataset.feature_space()` or a `transform` can encode"


class UnknownLabelError(ValueError):
    """The user named a label that the data lacks."""


class Code(str):
    """Python code. Any other string is quoted."""

    def __repr__(self) -> str:
        return str(self)


def _code(name: str, *arguments: Any, **keywords: Any) -> Code:
    """A call of a public name, without the keywords that are `None`."""
    named = (f"{keyword}={value!r}" for keyword, value in keywords.items() if value is not None)
    return Code(f"keras_dsops.{name}({', '.join([*map(repr, arguments), *named])})")


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def _is_id(name: str) -> bool:
    return not _ID_WORDS.isdisjoint(_words_in(name)[-1:])


@dataclasses.dataclass
class Call:
    """What is known of the data, and the arguments so far.

    Attributes:
        files: The first argument.
        counts: Says which features are missing, and in the whole data if that is counted.
        sample: The values of the features that nothing has used yet.
        is_whole: Whether the sample is all of the data.
        is_alone: Whether there is no other split, which might hold longer lists.
        learns_from_data: Whether class numbers or means come from this data, which other data must then share.
        notes: What is guessed or left out, for the user.
    """

    files: str | list[str]
    inference: SchemaInference
    counts: FeatureCounts
    sample: dict[str, Summary]
    is_whole: bool
    is_alone: bool
    features: dict[str, Code] = dataclasses.field(default_factory=dict)
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    learns_from_data: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)

    def has_gaps(self, name: str) -> bool:
        return self.counts.missing(name) > 0

    def varies(self, name: str) -> bool:
        """Whether it is read as a list of any length."""
        summary, usage = self.sample[name], self.counts.main_usage(name)[1]
        is_optional_list = self.has_gaps(name) and not summary.is_scalar
        return self.counts.is_list(name) or usage.fewest < usage.most or summary.lengths.varies or is_optional_list

    def varies_twice(self, name: str) -> bool:
        """Whether it is a feature list whose steps vary in size, which `Padded` cannot fix."""
        usage = self.counts.main_usage(name)[1]
        return self.counts.is_list(name) and usage.fewest < usage.most

    def text(self, files: str | list[str] | None = None, features: Code | None = None, **more: Any) -> str:
        order = ["inputs", "label", "sample_weight", "missing", "where", "transform"]
        keywords = {name: self.keywords.get(name) for name in order} | more
        specs: list[Any] = [features or self.features] * bool(features or self.features)
        if not features and len(self.features) > 2 and len(set(self.features.values())) == 1:
            specs = [Code(f"dict.fromkeys({list(self.features)}, {next(iter(self.features.values()))})")]
        return str(_code("parsed_tfrecords", files or self.files, *specs, **keywords))


def suggested_call(
    files: str | list[str], paths: list[str], inference: SchemaInference, label: str | None, is_alone: bool
) -> Call:
    """`files` is how the user names the `paths`. Unless they are alone, other splits will be read in the same way."""
    sampled = paths[:: -(-len(paths) // _FILES_SAMPLED)]
    stats = gather_stats(sampled, _SAMPLE_BYTES // len(sampled))
    counts = inference.feature_counts
    is_whole = inference.is_exact and stats.feature_counts.records == counts.records
    clashes = {*counts.clashes, *(name for name in stats.features if list_title(name) in stats.features)}
    left_out = clashes | set(map(list_title, clashes))
    sample = {name: summary for name, summary in stats.features.items() if name not in left_out}
    call = Call(files, inference, counts, sample, is_whole, is_alone)
    if label in clashes:
        raise UnknownLabelError(f"The label {label!r} {_CLASH}.")
    if clashes:
        call.notes.append(f"Left out, as each {_CLASH}: {listing(sorted(clashes), 4)}.")
    images = [name for name, each in call.sample.items() if each.is_image and name != label and not call.has_gaps(name)]
    image = min(images, key=lambda name: _is_mask(call, name), default=None)
    if image:
        spec = _image_spec(call, image)
        call.features[image] = _padded_spec(call, image, spec) if call.varies(image) else spec
    _choose_label(call, image, label)
    if image:
        call.keywords["inputs"] = image
        if others := [name for name, summary in call.sample.items() if summary.is_image and name != image]:
            call.notes.append(f"Left out, as further images: {listing(others, 4)}.")
    else:
        _choose_columns(call)
    return call


def _is_mask(call: Call, name: str) -> bool:
    return set(call.sample[name].formats) == {"PNG"} and not _MASK_WORDS.isdisjoint(_words_in(name))


def _choose_label(call: Call, image: str | None, given: str | None) -> None:
    """`image` is the input that masks and boxes would be `like`."""
    if given is not None and given not in call.sample:
        raise UnknownLabelError(f"No record has a value of the label {given!r}. {suggest(given, call.sample)}")
    stored = [name for name in call.sample if isinstance(call.inference.stored_spec(name), ClassLabel)]
    if name := given or next(iter(stored), None):
        _use(call, name, image)
        _leave_out(call, [other for other in call.sample if {*_words_in(name)} & {*_words_in(other)} & {*_LABEL_WORDS}])
    elif image and _use_boxes(call, image):
        return
    elif names := _likely_labels(call, image):
        filled = sum(call.counts.records - call.counts.missing(name) for name in names)
        are_flags = all(call.sample[name].tally.values.tolist() == [1] for name in names)
        if len(names) > 1 and are_flags and filled == call.counts.records:
            call.features |= {name: _code("Tensor", call.sample.pop(name).dtype, default_value=0) for name in names}
            call.keywords["label"] = names
        else:
            _use(call, names[0], image)
            _leave_out(call, names[1:])
        call.notes.append("The label is a guess. For another, pass `--label NAME`.")
    else:
        call.notes.append(
            f"No feature looks like a label. Pass `--label NAME`, with one of {listing(call.sample, 20)}."
        )


def _leave_out(call: Call, names: list[str]) -> None:
    """Such as a class's name beside its number."""
    for name in names:
        del call.sample[name]
    if names:
        call.notes.append(f"Left out, as they may give the label away: {listing(names, 4)}.")


def _likely_labels(call: Call, image: str | None) -> list[str]:
    """The likeliest first."""
    sample = {name: summary for name, summary in call.sample.items() if name != image}
    if not sample or len(call.sample) < 2:
        return []
    for word in _LABEL_WORDS:
        named = [name for name in sample if word in _words_in(name) and not sample[name].is_image]
        if named:
            return sorted(named, key=lambda n: (sample[n].dtype == "string", call.varies(n), _words_in(n) != [word]))
    masks = [name for name in sample if image and _is_mask(call, name)]
    plain = [name for name in sample if name.lower() == "y" and not _is_coordinate(call, name)]
    classes = [name for name, each in sample.items() if each.is_scalar and each.is_categorical(_MOST_CLASSES)]
    classes = [name for name in classes if sample[name].tally.distinct != 1 and not _is_bookkeeping(name)]
    return masks[:1] or plain or classes * (len(classes) == 1)


def _is_bookkeeping(name: str) -> bool:
    return _is_id(name) or not _STORAGE_WORDS.isdisjoint(_words_in(name)[-1:])


def _is_coordinate(call: Call, name: str) -> bool:
    """Beside further features, and an `x` of the same form."""
    x, y = call.sample.get("x" if name == "y" else "X"), call.sample[name]
    return bool(x and len(call.sample) > 2 and (x.dtype, x.lengths.counts.keys()) == (y.dtype, y.lengths.counts.keys()))


def _use(call: Call, name: str, image: str | None) -> None:
    summary, varies = call.sample[name], call.varies(name)
    call.keywords["label"] = name
    if summary.is_image:
        like = _code("Mask" if _is_mask(call, name) else "Image", like=image)
        call.features[name] = like if image else _image_spec(call, name)
    elif tensor := _serialized_tensor(call, name):
        call.features[name] = _code("Tensor", *tensor)
    elif isinstance(call.inference.stored_spec(name), ClassLabel):
        call.learns_from_data = True
    elif summary.dtype == "string" or (not varies and _are_other_integers(call, name)):
        call.features[name] = _code("ClassLabel", one_hot=varies or not summary.is_scalar or None)
        call.learns_from_data = True
    elif call.varies_twice(name):
        call.features[name] = _code("Padded", value=-1)
        call.notes.append(f"{name!r} is padded with -1, which the loss must leave out.")
    elif varies:
        call.features[name], call.keywords["sample_weight"] = _padded_spec(call, name), f"{name}:mask"
    if not varies and (call.has_gaps(name) or (summary.numbers.nan and summary.is_scalar)):
        call.keywords["where"] = Code(f"lambda f: f.has({name!r})")
        call.notes.append(f"Records with no value of {name!r} are left out.")
    del call.sample[name]


def _are_other_integers(call: Call, name: str) -> bool:
    """Classes that a loss would not take: -1 and 1, or a few from 1 on. Others may be amounts, such as ages."""
    summary = call.sample[name]
    values = summary.tally.values.tolist() if summary.is_scalar and "int" in summary.dtype else []
    is_from_one = values == list(range(1, len(values) + 1)) and summary.is_categorical(_MOST_CLASSES)
    if are_classes := values == [-1, 1] or (len(values) > 1 and is_from_one):
        call.notes.append(f"{name!r} is taken for classes, and numbered from 0. If it is an amount, drop its spec.")
    return are_classes


def _use_boxes(call: Call, image: str) -> bool:
    prefixes = [name.removesuffix("xmin") for name in call.sample if name.rpartition("/")[2] == "xmin"]
    for prefix in (prefix for prefix in prefixes if all(prefix + side in call.sample for side in _SIDES)):
        sides = [call.sample[prefix + side] for side in _SIDES]
        if any(side.dtype != "float32" or side.numbers.high > 2 for side in sides):
            call.notes.append(f"The boxes under {prefix!r} are in pixels, and `Boxes` needs fractions of the image.")
            continue
        beside = [name for name, each in call.sample.items() if each.lengths.counts == sides[0].lengths.counts]
        classes = [name for name in beside if {*_words_in(name)} & {"label", "labels", "class", "category"}]
        labels = min(classes, key=lambda name: call.sample[name].dtype == "string", default=None)
        call.learns_from_data = labels is not None and call.sample[labels].dtype == "string"
        call.features["boxes"] = _code("Boxes", prefix.rstrip("/"), like=image, labels=labels)
        call.keywords["label"] = "boxes"
        return True
    return False


def _choose_columns(call: Call) -> None:
    numbers, apart, left_out = [], [], collections.defaultdict(list)
    for name in call.sample:
        tensor = _serialized_tensor(call, name)
        if reason := None if tensor and tensor[0] != "string" else _reason_to_leave_out(call, name):
            left_out[reason].append(name)
        elif tensor:
            call.features[name] = _code("Tensor", *tensor)
            apart.append(name)
        elif call.varies(name):
            call.features |= {} if call.varies_twice(name) else {name: _padded_spec(call, name)}
            apart.append(name)
        else:
            numbers.append(name)
    if filled := [name for name in numbers if call.has_gaps(name)]:
        call.keywords["missing"] = "mean" if call.inference.is_exact else 0
        call.learns_from_data = True
        call.notes.append(f"Filled where missing, and marked by a `:present` input: {listing(filled, 4)}.")
    if not (numbers or apart) and left_out[_STRINGS]:
        _use_text(call, text := max(left_out[_STRINGS], key=lambda name: call.sample[name].string_sizes.percentile(50)))
        left_out[_STRINGS].remove(text)
    elif numbers or apart:
        inputs: dict[str, Any] = {name: name for name in apart}
        if numbers:
            inputs["numbers" if "numbers" not in inputs else numbers[0]] = _side_by_side(call, numbers, filled)
        call.keywords["inputs"] = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    call.notes += [f"Left out, as {reason}: {listing(names, 4)}." for reason, names in left_out.items() if names]
    if "inputs" not in call.keywords:
        call.notes.append("No feature can go to a model as it is stored. Give one a spec, or pass a `transform`.")


def _reason_to_leave_out(call: Call, name: str) -> str | None:
    summary, counts = call.sample[name], call.counts
    numbers, is_single = summary.numbers, summary.is_scalar and not call.varies(name)
    if is_single and _is_id(name) and "float" not in summary.dtype:
        return "ids"
    if sum(bool(kind) for kind in counts.features[name, counts.is_list(name)]) > 1:
        return "they have mixed types"
    if 2 * counts.missing(name) > counts.records and is_single:
        return "most records lack them"
    if summary.is_image:
        return "images that some records lack"
    if summary.dtype == "string":
        is_text = all(b"\0" not in value for value in summary.tally.values[:100])
        return _STRINGS if is_text else "bytes, which `Tensor(dtype, shape)` can read if they are raw numbers"
    if numbers.nan or numbers.infinite:
        return "they hold NaN or infinity"
    return "ids or times" if "int" in summary.dtype and max(-numbers.low, numbers.high) > _EXACT_IN_FLOAT32 else None


def _side_by_side(call: Call, names: list[str], filled: list[str]) -> Any:
    """A long list is written as the features that are not in it."""
    marks = [f"{name}:present" for name in filled]
    others = sorted(set(call.counts.names) - set(names))
    if len(names + marks) > max(_MOST_NAMES_SPELLED, len(others)) and not call.counts.clashes:
        listed = f"[name for name in {_code('infer_schema', call.files)} if name not in {others}]"
        return Code(f"{listed} + {marks}" if marks else listed)
    return names[0] if len(names) == 1 and not (call.sample[names[0]].is_scalar or marks) else names + marks


def _use_text(call: Call, name: str) -> None:
    summary, call.keywords["inputs"] = call.sample[name], name
    are_short = summary.string_sizes.percentile(90) < 40
    if are_short and summary.is_categorical(_MOST_CATEGORIES) and not call.has_gaps(name):
        call.features[name], call.learns_from_data = _code("ClassLabel", one_hot=True), True
        return
    is_one_text = summary.is_scalar and not call.varies(name)
    layer = (
        "TextVectorization(20000, output_sequence_length=128)" if is_one_text else "StringLookup(20000, mask_token='')"
    )
    call.keywords["transform"] = Code(
        f"{_code('parsed_tfrecords', call.files, inputs=name)}.adapt(keras.layers.{layer})"
    )
    call.notes.append(f"{name!r} is taken for text, and becomes the numbers of its {'first 128 ' * is_one_text}words.")


def _first_values(call: Call, name: str) -> list[bytes]:
    values = list[bytes]()
    for value, _ in itertools.islice(call.inference.stored_bytes(name), _VALUES_LOOKED_AT):
        values.append(value)
        if sum(map(len, values)) > _BYTES_LOOKED_AT:
            break
    return values


def _image_spec(call: Call, name: str) -> Code:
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
    return _code("Image", height if height == width else (height, width), dtype="float32" if is_deep else None)


def _serialized_tensor(call: Call, name: str) -> tuple[str, tuple[int | None, ...]] | None:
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


def _padded_spec(call: Call, name: str, of: Code | None = None) -> Code:
    """A static width, so that XLA compiles once."""
    (_, usage), lengths = call.counts.main_usage(name), call.sample[name].lengths
    is_feature_list, stored = call.counts.is_list(name), call.inference.stored_spec(name)
    step = usage.most if is_feature_list else math.prod(getattr(stored, "step_shape", getattr(stored, "shape", ())))
    is_counted = call.inference.is_exact and not is_feature_list and usage.most > 1
    longest = (usage.most if is_counted else lengths.percentile(100)) // step
    if longest <= _WIDEST and call.is_alone and (is_counted or call.is_whole):
        return _code("Padded", longest, of=of)
    call.notes.append(f"{name!r} is cut to {min(longest, _WIDEST)} values. A `Bucket` would keep them all.")
    return _code("Padded", min(longest, _WIDEST), truncate=True, of=of)
