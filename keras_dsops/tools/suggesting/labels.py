"""Guesses the label of a data set from its names and values."""

from keras_dsops.messages import listing, suggest
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.tools.suggesting.call import (
    Call,
    Code,
    code,
    image_spec,
    is_id,
    padded_spec,
    serialized_tensor,
    words_in,
)

_LABEL_WORDS = ("label", "labels", "target", "targets", "class", "response", "outcome", "clicked", "species")
_MASK_WORDS = {"mask", "segmentation", "trimap"}
_STORAGE_WORDS = {"height", "width", "depth", "channels", "format", "colorspace", "shape", "split"}
_SIDES = ("xmin", "ymin", "xmax", "ymax")
_MOST_CLASSES = 100


class UnknownLabelError(ValueError):
    """The user named a label that the data lacks."""


def is_mask(call: Call, name: str) -> bool:
    return set(call.sample[name].formats) == {"PNG"} and not _MASK_WORDS.isdisjoint(words_in(name))


def choose_label(call: Call, image: str | None, given: str | None) -> None:
    """`image` is the input that masks and boxes would be `like`."""
    if given is not None and given not in call.sample:
        raise UnknownLabelError(f"No record has a value of the label {given!r}. {suggest(given, call.sample)}")
    stored = [name for name in call.sample if isinstance(call.inference.stored_spec(name), ClassLabel)]
    if name := given or next(iter(stored), None):
        _use(call, name, image)
        _leave_out(call, [other for other in call.sample if {*words_in(name)} & {*words_in(other)} & {*_LABEL_WORDS}])
    elif image and _use_boxes(call, image):
        return
    elif names := _likely_labels(call, image):
        filled = sum(
            call.inference.feature_counts.records - call.inference.feature_counts.missing(name) for name in names
        )
        are_flags = all(call.sample[name].tally.values.tolist() == [1] for name in names)
        if len(names) > 1 and are_flags and filled == call.inference.feature_counts.records:
            call.features |= {name: code("Tensor", call.sample.pop(name).dtype, default_value=0) for name in names}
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
        named = [name for name in sample if word in words_in(name) and not sample[name].is_image]
        if named:
            return sorted(named, key=lambda n: (sample[n].dtype == "string", call.varies(n), words_in(n) != [word]))
    masks = [name for name in sample if image and is_mask(call, name)]
    plain = [name for name in sample if name.lower() == "y" and not _is_coordinate(call, name)]
    classes = [name for name, each in sample.items() if each.is_scalar and each.is_categorical(_MOST_CLASSES)]
    classes = [name for name in classes if sample[name].tally.distinct != 1 and not _is_bookkeeping(name)]
    return masks[:1] or plain or classes * (len(classes) == 1)


def _is_bookkeeping(name: str) -> bool:
    return is_id(name) or not _STORAGE_WORDS.isdisjoint(words_in(name)[-1:])


def _is_coordinate(call: Call, name: str) -> bool:
    """Beside further features, and an `x` of the same form."""
    x, y = call.sample.get("x" if name == "y" else "X"), call.sample[name]
    return bool(x and len(call.sample) > 2 and (x.dtype, x.lengths.counts.keys()) == (y.dtype, y.lengths.counts.keys()))


def _use(call: Call, name: str, image: str | None) -> None:
    summary, varies = call.sample[name], call.varies(name)
    call.keywords["label"] = name
    if summary.is_image:
        like = code("Mask" if is_mask(call, name) else "Image", like=image)
        call.features[name] = like if image else image_spec(call, name)
    elif tensor := serialized_tensor(call, name):
        call.features[name] = code("Tensor", *tensor)
    elif isinstance(call.inference.stored_spec(name), ClassLabel):
        call.numbers_classes = True
    elif summary.dtype == "string" or (not varies and _are_other_integers(call, name)):
        call.features[name] = code("ClassLabel", one_hot=varies or not summary.is_scalar or None)
        call.numbers_classes = True
    elif call.varies_twice(name):
        call.features[name] = code("Padded", value=-1)
        call.notes.append(f"{name!r} is padded with -1, which the loss must leave out.")
    elif varies:
        call.features[name], call.keywords["sample_weight"] = padded_spec(call, name), f"{name}:mask"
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
        classes = [name for name in beside if {*words_in(name)} & {"label", "labels", "class", "category"}]
        labels = min(classes, key=lambda name: call.sample[name].dtype == "string", default=None)
        call.numbers_classes = labels is not None and call.sample[labels].dtype == "string"
        call.features["boxes"] = code("Boxes", prefix.rstrip("/"), like=image, labels=labels)
        call.keywords["label"] = "boxes"
        return True
    return False
