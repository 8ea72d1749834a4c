"""What lies in an image, such as its mask or its boxes, must move with it. These checks find what would not."""

import math
import re
from collections.abc import Collection, Sequence

from keras_dsops.images.geometry import geometry
from keras_dsops.messages import listing, warn
from keras_dsops.schema.dtypes import STRING, is_floating
from keras_dsops.schema.feature import Feature, Origin, origin_of
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.schema.pictures import Image, Mask, leaders_in, picture_in, stored_sizes

_LEAST_SIDE = 8
_BOXES = re.compile(r"(\b|_)(b?box(es)?|[xy]_?(min|max))$", re.IGNORECASE)
_POINTS = re.compile(r"(key_?points?|landmarks?)(/[xy])?$", re.IGNORECASE)


def check_pictures(
    features: Sequence[Feature], labels: Collection[str], is_training: bool, inference: SchemaInference
) -> None:
    """Refuses an `Image` that is cropped, padded or flipped apart from what belongs to it."""
    leaders = leaders_in(features)
    images = [each for each in leaders if isinstance(each.spec, Image)]
    for image in images:
        is_random = is_training and image.is_random
        if not (is_random or image.spec.resize in ("crop", "pad") or image.spec.center_crop):
            continue
        others = [each for each in leaders if isinstance(each.spec, Mask)]
        if is_random:
            others += [each for each in images if _is_label_apart(image, each, labels)]
        if others:
            raise ValueError(
                f"{image.name!r} is cropped, padded or flipped apart from {listing([each.name for each in others])}. "
                f"If they show one scene, give the others `like={image.name!r}`. If not, move it in "
                "`record_transform`."
            )
        refuse_left_behind(f"{image.name!r} is cropped, padded or flipped", image, features, inference)


def _is_label_apart(image: Feature, other: Feature, labels: Collection[str]) -> bool:
    """Two random views of one stored image are meant to differ."""
    are_views = other.is_random and other.key == image.key
    return (other.name in labels) != (image.name in labels) and not are_views


def refuse_left_behind(change: str, image: Feature, features: Sequence[Feature], inference: SchemaInference) -> None:
    """For features that were never said to be `like` it, but whose names or shapes show that they are."""
    for feature in features:
        if fix := _fix_for(feature, image, inference):
            raise ValueError(f"{change}, but {feature.name!r} would stay as it is. {fix}")


def _fix_for(feature: Feature, image: Feature, inference: SchemaInference) -> str | None:
    if feature.name == image.name or feature.leader or feature.is_derived or feature.dtype == STRING:
        return None
    name, shape, move_both = feature.name, feature.shape, "move both in `record_transform`"
    if is_floating(feature.dtype) and (_BOXES.search(name) or shape == (None, 4)):
        prefix = re.sub(r"/?[xy](min|max)$", "", name)
        return f"Read it with `Boxes({prefix!r}, like={image.name!r})`, or {move_both}."
    if shape and _POINTS.search(name):
        return f"Leave the image as it is stored, and {move_both}."
    if not picture_in(feature) and (grid := _grid_in(feature, image, inference)):
        spec = f"Tensor({feature.dtype.name!r}, {grid}, like={image.name!r})"
        return (
            f"Give it the spec `{spec}`, or {move_both}. If it is no part of the picture, give it a `Tensor` spec of "
            "one axis."
        )
    return None


def _grid_in(feature: Feature, image: Feature, inference: SchemaInference) -> tuple[int | None, ...] | None:
    """Its shape, if it has the image's proportions. A flat list that was inferred needs a value for each pixel."""
    is_clip = len(feature.shape) == 4 or (len(feature.shape) == 3 and feature.shape[0] is None)
    shape = feature.shape[is_clip:]
    is_flat = len(shape) == 1 and origin_of(feature.spec) is Origin.INFERRED and (shape[0] or 0) >= _LEAST_SIDE**2
    if not (is_flat or (len(shape) > 1 and all(side is None or side >= _LEAST_SIDE for side in shape[:2]))):
        return None
    sizes = [image.shape[:2], *(stored_sizes(image.key, inference)[:1] if picture_in(image) else ())]
    known = [(height, width) for height, width in sizes if height and width]
    if is_flat:
        return next(((*size, 1) for size in known if math.prod(size) == shape[0]), None)
    if None in shape[:2]:
        return shape if shape[:2] == (None, None) and len(shape) == 3 else None
    return shape if any(geometry.have_one_shape(*shape[:2], *size) for size in known) else None


def warn_of_decoding_again(features: Sequence[Feature]) -> None:
    """For a cache in training."""
    for image in leaders_in(features):
        if image.is_random and image.spec.is_cropped_at_random and not image.spec.prescale:
            warn(
                f"{image.name!r} is cropped at random, so the cache keeps it encoded, and each epoch decodes it again. "
                f"With `Image(..., prescale={max(image.spec.size) * 8 // 7})` it would keep pixels, and be about "
                "five times as fast."
            )
