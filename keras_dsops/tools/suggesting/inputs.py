"""Chooses the features that a model can take as they are, and says why it leaves the others out."""

import collections
from typing import Any

from keras_dsops.messages import listing
from keras_dsops.records.feature_counts import list_title
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.tools.feature_stats import gather_stats
from keras_dsops.tools.suggesting.call import Call, Code, code, image_spec, is_id, padded_spec, serialized_tensor
from keras_dsops.tools.suggesting.labels import UnknownLabelError, choose_label, is_mask

_SAMPLE_BYTES = 2**24
_FILES_SAMPLED = 32
_MOST_NAMES_SPELLED = 16
_MOST_CATEGORIES = 1000
_CLASH = "names both a context feature and a feature list, so that a `Schema` must say which is meant"
_STRINGS = "strings, which `ClassLabel`, `dataset.feature_space()` or a `transform` can encode"


def suggested_call(
    files: str | list[str], paths: list[str], inference: SchemaInference, label: str | None, is_alone: bool
) -> Call:
    """`files` is how the user names the `paths`. Unless they are alone, other splits will be read in the same way."""
    sampled = paths[:: -(-len(paths) // _FILES_SAMPLED)]
    stats = gather_stats(sampled, _SAMPLE_BYTES // len(sampled))
    is_whole = inference.is_exact and stats.feature_counts.records == inference.feature_counts.records
    clashes = {
        *inference.feature_counts.clashes,
        *(name for name in stats.features if list_title(name) in stats.features),
    }
    left_out = clashes | set(map(list_title, clashes))
    sample = {name: summary for name, summary in stats.features.items() if name not in left_out}
    call = Call(files, inference, sample, is_whole, is_alone)
    if label in clashes:
        raise UnknownLabelError(f"The label {label!r} {_CLASH}.")
    if clashes:
        call.notes.append(f"Left out, as each {_CLASH}: {listing(sorted(clashes), 4)}.")
    images = [name for name, each in call.sample.items() if each.is_image and name != label and not call.has_gaps(name)]
    image = min(images, key=lambda name: is_mask(call, name), default=None)
    if image:
        spec = image_spec(call, image)
        call.features[image] = padded_spec(call, image, spec) if call.varies(image) else spec
    choose_label(call, image, label)
    if image:
        call.keywords["inputs"] = image
        if others := [name for name, summary in call.sample.items() if summary.is_image and name != image]:
            call.notes.append(f"Left out, as further images: {listing(others, 4)}.")
    else:
        _choose_columns(call)
    return call


def _choose_columns(call: Call) -> None:
    numbers, apart, left_out = [], [], collections.defaultdict(list)
    for name in call.sample:
        tensor = serialized_tensor(call, name)
        if reason := None if tensor and tensor[0] != "string" else _reason_to_leave_out(call, name):
            left_out[reason].append(name)
        elif tensor:
            call.features[name] = code("Tensor", *tensor)
            apart.append(name)
        elif call.varies(name):
            call.features |= {} if call.varies_twice(name) else {name: padded_spec(call, name)}
            apart.append(name)
        else:
            numbers.append(name)
    if filled := [name for name in numbers if call.has_gaps(name)]:
        call.notes.append(f"Filled with 0 where missing: {listing(filled, 4)}.")
    if not (numbers or apart) and left_out[_STRINGS]:
        _use_text(call, text := max(left_out[_STRINGS], key=lambda name: call.sample[name].string_sizes.percentile(50)))
        left_out[_STRINGS].remove(text)
    elif numbers or apart:
        inputs: dict[str, Any] = {name: name for name in apart}
        if numbers:
            inputs["numbers" if "numbers" not in inputs else numbers[0]] = _side_by_side(call, numbers)
        call.keywords["inputs"] = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    call.notes += [f"Left out, as {reason}: {listing(names, 4)}." for reason, names in left_out.items() if names]
    if "inputs" not in call.keywords:
        call.notes.append("No feature can go to a model as it is stored. Give one a spec, or pass a `transform`.")


def _reason_to_leave_out(call: Call, name: str) -> str | None:
    summary, feature_counts = call.sample[name], call.inference.feature_counts
    numbers, is_single = summary.numbers, summary.is_scalar and not call.varies(name)
    if is_single and is_id(name) and "float" not in summary.dtype:
        return "ids"
    if sum(bool(kind) for kind in feature_counts.features[name, feature_counts.is_list(name)]) > 1:
        return "they have mixed types"
    if 2 * feature_counts.missing(name) > feature_counts.records and is_single:
        return "most records lack them"
    if summary.is_image:
        return "images that some records lack"
    if summary.dtype == "string":
        is_text = all(b"\0" not in value for value in summary.tally.values[:100])
        return _STRINGS if is_text else "bytes, which `Tensor(dtype, shape)` can read if they are raw numbers"
    if numbers.nan or numbers.infinite:
        return "they hold NaN or infinity"
    return "ids or times" if "int" in summary.dtype and max(-numbers.low, numbers.high) > 10**9 else None


def _side_by_side(call: Call, names: list[str]) -> Any:
    """A long list is written as the features that are not in it."""
    others = sorted(set(call.inference.feature_counts.names) - set(names))
    if len(names) > max(_MOST_NAMES_SPELLED, len(others)) and not call.inference.feature_counts.clashes:
        return Code(f"[name for name in {code('infer_schema', call.files)} if name not in {others}]")
    return names[0] if len(names) == 1 and not call.sample[names[0]].is_scalar else names


def _use_text(call: Call, name: str) -> None:
    summary, call.keywords["inputs"] = call.sample[name], name
    if (
        summary.is_categorical(_MOST_CATEGORIES)
        and not call.has_gaps(name)
        and summary.string_sizes.percentile(90) < 40
    ):
        call.features[name], call.numbers_classes = code("ClassLabel", one_hot=True), True
        return
    is_one_text = summary.is_scalar and not call.varies(name)
    layer = "TextVectorization(20000, output_sequence_length=128)" if is_one_text else "StringLookup(20000)"
    call.keywords["transform"] = Code(
        f"{code('parsed_tfrecords', call.files, inputs=name)}.adapt(keras.layers.{layer})"
    )
    call.notes.append(f"{name!r} is taken for text, and becomes the numbers of its {'first 128 ' * is_one_text}words.")
