"""`Image`."""

import dataclasses
import itertools
import numbers
from typing import Any

import tensorflow as tf

from keras_dsops.messages import DataError, check_choice, check_int
from keras_dsops.ops.common import require
from keras_dsops.records.kernels.layouts import BYTES
from keras_dsops.schema.features import pixels
from keras_dsops.schema.features.base import Samples, item_of
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.headers import FORMATS, JPEG, declared_sizes, has_16_bits, magic_of
from keras_dsops.schema.features.picture import MAX_SIDE, Picture, check_name, checked_size

_IMAGES_LOOKED_AT = 32


@dataclasses.dataclass(frozen=True)
class Image:
    """A JPEG, PNG, GIF (its first frame), BMP or WebP image, decoded to `[height, width, channels]`.

    >>> features = {"image": Image(224, random_crop=0.3, random_flip=True, prescale=256)}

    Args:
        size: `(height, width)`, or one number for both. `None`: the stored size, which may vary only at `batch_size=1`.
        channels: 1, 3 or 4. Grey, RGB, RGBA and CMYK images are all converted to it.
        dtype: `"uint8"`, `"uint16"` (for 16-bit PNG), or a float type. Floats run from 0 to 255, as in Keras.
        resize: `"stretch"`; `"crop"` or `"pad"`, which keep the aspect ratio; `"none"`, to refuse other sizes; or
            `"keep"`, for batches that each have the stored size of their images.
        random_crop: Use a random part of each image, with at least this fraction of the area.
        random_flip: Mirror half of the images. All randomness follows the seed, changes each epoch, and applies only
            to training data: never to a validation subset, in a layer or in an exported model.
        random_aspect: Make a crop up to this many times as wide for its height, or as high for its width, such as 4/3.
        prescale: First shrink the shorter side to this. Crops come from that, and `cache` keeps it decoded.
        like: The name of another image of the record, whose size, crop and flip this one shares.
    """

    size: Any = None
    channels: int = 3
    dtype: Any = "uint8"
    _: dataclasses.KW_ONLY
    resize: str = "stretch"
    random_crop: float | None = None
    random_flip: bool = False
    # Positions and caches are matched by a spec's JSON, so that leaves these out unless they are set.
    random_aspect: float | None = dataclasses.field(default=None, metadata={"optional": True})
    prescale: int | None = dataclasses.field(default=None, metadata={"optional": True})
    like: str | None = dataclasses.field(default=None, metadata={"optional": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checked_size(self.size))
        object.__setattr__(self, "dtype", tf.as_dtype(self.dtype).name)
        check_choice("channels", self.channels, (1, 3, 4))
        check_choice("dtype", self.dtype, ("uint8", "uint16", "float16", "bfloat16", "float32", "float64"))
        check_choice("resize", self.resize, ("stretch", "crop", "pad", "none", "keep"))
        check_choice("random_flip", self.random_flip, (True, False))
        if self.random_crop is not None:
            crop = self.random_crop
            if isinstance(crop, bool) or not (isinstance(crop, numbers.Real) and 0 < float(crop) <= 1):
                raise ValueError(f"`random_crop` must be a fraction of the area, such as 0.5. Received: {crop!r}")
            object.__setattr__(self, "random_crop", float(crop))
        if self.random_aspect is not None:
            if not (isinstance(self.random_aspect, numbers.Real) and 1 <= float(self.random_aspect) <= 100):
                raise ValueError(
                    f"`random_aspect` must be from 1 to 100, such as 4/3. Received: {self.random_aspect!r}"
                )
            object.__setattr__(self, "random_aspect", float(self.random_aspect))
        if self.prescale is not None:
            object.__setattr__(self, "prescale", check_int("prescale", self.prescale, 1, MAX_SIDE))
        self._check_geometry()

    def _check_geometry(self) -> None:
        resizing = [name for name in ("random_crop", "random_aspect", "prescale") if getattr(self, name)]
        if self.like is not None:
            check_name("like", self.like)
            if own := [*resizing, *["random_flip"] * self.random_flip, *["resize"] * (self.resize != "stretch")]:
                raise ValueError(f"An image that is `like` another takes its `{own[0]}` from that. Leave it out here.")
        elif resizing and (self.size is None or self.resize == "none"):
            raise ValueError(f"`{resizing[0]}` needs a `size` to resize the crops to.")
        elif self.resize == "keep" and self.size is not None:
            raise ValueError('With `resize="keep"`, images have their stored size. Leave out `size`.')

    @property
    def is_cropped_at_random(self) -> bool:
        return bool(self.random_crop or self.random_aspect)


class UnconvertedImage(Image):
    """An image that keeps the channels it is stored with. The first one sets `channels`; others must agree."""


class ImageFeature(Picture):
    spec_types = (Image,)

    @property
    def own_geometry(self) -> Image:
        return self.spec

    @property
    def channels(self) -> int:
        return self.spec.channels

    @property
    def can_lead(self) -> bool:
        return self.spec.like is None

    @property
    def kept_dtype(self) -> tf.DType:
        return tf.uint16 if self.dtype == tf.uint16 else tf.uint8

    @property
    def _has_room_for_16_bits(self) -> bool:
        return self.dtype == tf.uint16 or (self.dtype.is_floating and not self.geometry.prescale)

    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        if self._has_room_for_16_bits:
            return encoded
        fix = '`dtype="uint16"`' if self.geometry.prescale else '`dtype="uint16"`, or a float type for 0 to 255'
        with require(~has_16_bits(encoded), f"Feature {self.name!r} is a PNG of 16 bits, not 8. Give it {fix}."):
            return tf.identity(encoded)

    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        is_resized = bool(self.leader) or self.spec.resize not in ("none", "keep")

        def part(dtype: tf.DType) -> tf.Tensor:
            if isinstance(self.spec, UnconvertedImage):
                image = pixels.unconverted(self.name, encoded, self.channels, dtype)
            else:
                image = pixels.converted(self.name, encoded, self.channels, dtype)
            return self.resized(image if is_whole else self.cut(image, place), place.inner) if is_resized else image

        def any_format() -> tf.Tensor:
            if not (self.dtype.is_floating and self._has_room_for_16_bits):
                return part(self.kept_dtype)
            deep, usual = (
                (lambda: tf.cast(part(tf.uint16), tf.float32) / 257),
                (lambda: tf.cast(part(tf.uint8), tf.float32)),
            )
            return tf.cond(has_16_bits(encoded), deep, usual)

        def jpeg() -> tf.Tensor:
            is_own_frame = not (self.leader or self.spec.prescale)
            own = place if is_own_frame else place.in_frame(tf.image.extract_jpeg_shape(encoded)[:2])
            return self.resized(pixels.jpeg_region(encoded, own, is_whole), place.inner)

        can_scale = is_resized and self.channels == 3 and self.dtype != tf.uint16
        return tf.cond(magic_of(encoded) == JPEG, jpeg, any_format) if can_scale else any_format()

    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(pixels, size)

    def describe(self) -> tuple[str, str]:
        return str(list(self.item_shape)), f"image like {self.spec.like!r}" if self.spec.like else "image"

    def describe_draws(self) -> str:
        spec = self.spec
        draws = [f"cropped to {spec.random_crop:.0%} or more" if spec.random_crop else "", "flipped" * spec.random_flip]
        draws.insert(1, f"stretched up to {spec.random_aspect:.3g} times" if spec.random_aspect else "")
        return f"{self.name!r} is {', '.join(filter(None, draws))}" if any(draws) else ""

    def completed_item(self, samples: Samples) -> Image:
        image = self.spec
        if isinstance(image, UnconvertedImage) and image == item_of(samples.stored.get(self.name)):
            image = dataclasses.replace(image, channels=_stored_channels(self.name, samples) or image.channels)
        if image.size is not None or image.like or image.resize == "keep":
            return image
        sizes = stored_sizes(self.name, samples)
        if samples.has_one_record_a_batch and len(set(sizes)) > 1:
            return dataclasses.replace(image, resize="keep")
        return dataclasses.replace(image, size=sizes[0], resize="none")


def _first_values(name: str, samples: Samples) -> list[tuple[bytes, str]]:
    kind, usage = samples.feature_counts.main_usage(name)
    return (
        list(itertools.islice(samples.stored_bytes(name), _IMAGES_LOOKED_AT)) if kind == BYTES and usage.filled else []
    )


def stored_sizes(name: str, samples: Samples) -> list[tuple[int, ...]]:
    """Of the first image, or if a batch has one record, of the first few. One that is damaged is passed over."""
    found, sizes = _first_values(name, samples), []
    for value, _ in found:
        try:
            sizes.append(tuple(declared_sizes(name, tf.constant([value]))[0].numpy().tolist()))
        except tf.errors.InvalidArgumentError:
            continue
        if not samples.has_one_record_a_batch or len(set(sizes)) > 1:
            break
    if found and not sizes:
        raise DataError(
            f"{found[0][1]}: feature {name!r} is not a {FORMATS} image that can be decoded; it starts with "
            f"{found[0][0][:12]!r}. For raw pixels use `Tensor`; else re-encode or remove the record."
        )
    return sizes or [(1, 1)]  # Without bytes to look at, any will do: the check of the records reports the cause.


def _stored_channels(name: str, samples: Samples) -> int | None:
    for value, _ in _first_values(name, samples):
        try:
            declared_sizes(name, tf.constant([value]))
            channels = pixels.as_stored(name, tf.constant(value), tf.uint8).shape[2]
        except tf.errors.InvalidArgumentError:
            continue
        if channels == 2:
            raise DataError(
                f"Feature {name!r} of {samples.where} holds grey images with transparency, which cannot be read "
                f"as they are. To convert them to RGBA, pass `features={{{name!r}: Image(channels=4)}}`."
            )
        return channels
    return None
