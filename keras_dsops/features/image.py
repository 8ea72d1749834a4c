"""`Image`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.features.base import Encoded, Repeated, Samples, item_of
from keras_dsops.features.needs import Need
from keras_dsops.features.pixels import decode_images
from keras_dsops.kernels.layouts import BYTES
from keras_dsops.messages import DataError, check_choice, check_int
from keras_dsops.records.values import Values


@dataclasses.dataclass(frozen=True)
class Image:
    """A JPEG, PNG, GIF (its first frame) or BMP image, decoded to `[height, width, channels]`.

    >>> features = {"image": Image(size=(224, 224), resize="crop")}

    Args:
        size: `(height, width)`, or one number for both. `None`: the stored size, which must not vary.
        channels: 1, 3 or 4. Grey, RGB, RGBA and CMYK images are all converted to it.
        dtype: `"uint8"`, `"uint16"` (for 16-bit PNG), or a float type. Floats run from 0 to 255, as in Keras.
        resize: `"stretch"`; `"crop"` or `"pad"`, which keep the aspect ratio; or `"none"`, to refuse other sizes.
        random_crop: Use a random part of each image, with at least this fraction of the area. Only the part is decoded.
        random_flip: Mirror half of the images. Both follow the seed, change each epoch, and apply only to training
            data: never to a validation subset, in a layer or in an exported model.
    """

    size: Any = None
    channels: int = 3
    dtype: Any = "uint8"
    _: dataclasses.KW_ONLY
    resize: str = "stretch"
    random_crop: float | None = None
    random_flip: bool = False

    def __post_init__(self) -> None:
        if self.size is not None:
            sides = list(self.size) if isinstance(self.size, Sequence) else [self.size] * 2
            if len(sides) != 2:
                raise ValueError(f"`size` must be (height, width). Received: size={self.size!r}")
            object.__setattr__(self, "size", tuple(check_int("size", side, 1, 2**14) for side in sides))
        object.__setattr__(self, "dtype", tf.as_dtype(self.dtype).name)
        check_choice("channels", self.channels, (1, 3, 4))
        check_choice("dtype", self.dtype, ("uint8", "uint16", "float16", "bfloat16", "float32", "float64"))
        check_choice("resize", self.resize, ("stretch", "crop", "pad", "none"))
        check_choice("random_flip", self.random_flip, (True, False))
        if self.random_crop is not None:
            if not (isinstance(self.random_crop, float) and 0 < self.random_crop <= 1):
                raise ValueError(
                    f"`random_crop` must be a fraction of the area, such as 0.5. Received: {self.random_crop!r}"
                )
            if self.size is None or self.resize == "none":
                raise ValueError("`random_crop` needs a `size` to resize the crops to.")


class UnconvertedImage(Image):
    """An image that keeps the channels it is stored with. The first one sets `channels`; others must agree."""


class ImageFeature(Encoded):
    spec_types = (Image,)

    def needs(self) -> list[Need]:
        if self.spec.size is None:
            raise ValueError(f"Feature {self.name!r} needs a `size`, since there is no data to tell it from.")
        return [Need(self.name, tf.string, self.is_list, 1, optional=self.is_list)]

    def column(self, parsed: Mapping[str, Any], epoch_seed: tf.Tensor | None = None) -> Any:
        return self.decode(parsed[self.name], epoch_seed)

    def decode(self, encoded: tf.Tensor, epoch_seed: tf.Tensor | None) -> Any:
        return decode_images(self.name, self.spec, encoded, epoch_seed, isinstance(self.spec, UnconvertedImage))

    def as_array(self, values: Values) -> np.ndarray:
        return values.rows([], None)

    def describe(self) -> tuple[str, str]:
        return str(list(self.item_shape)), "image"

    @property
    def item_shape(self) -> tuple[int | None, ...]:
        return (*(self.spec.size or (None, None)), self.spec.channels)

    def list_spec(self) -> Any:
        return Repeated(self.spec, None)

    def completed_item(self, samples: Samples) -> Image:
        image, (kind, usage) = self.spec, samples.survey.main_usage(self.name)
        has_bytes = kind == BYTES and usage.filled
        if isinstance(image, UnconvertedImage) and image == item_of(samples.stored.get(self.name)) and has_bytes:
            image = dataclasses.replace(image, channels=self._stored_channels(samples))
        if image.size is not None:
            return image
        # Without bytes to look at, any size will do: the check of the records reports the cause.
        return dataclasses.replace(image, size=self._first_shape(samples)[:2] if has_bytes else (1, 1), resize="none")

    def _stored_channels(self, samples: Samples) -> int:
        if (channels := self._first_shape(samples)[2]) == 2:
            raise DataError(
                f"Feature {self.name!r} of {samples.where} holds grey images with transparency, which cannot be read "
                f"as they are. To convert them to RGBA, pass `features={{{self.name!r}: Image(channels=4)}}`."
            )
        return channels

    def _first_shape(self, samples: Samples) -> tuple[int, ...]:
        value, where = samples.first_bytes(self.name)
        try:
            return tuple(tf.io.decode_image(value, expand_animations=False).shape)
        except tf.errors.InvalidArgumentError as error:
            raise DataError(
                f"{where}: feature {self.name!r} is not a JPEG, PNG, GIF or BMP image that can be decoded; it starts "
                f"with {value[:12]!r}. For raw pixels use `Tensor`; else re-encode or remove the record."
            ) from error

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        return bool(self.spec.random_crop or self.spec.random_flip)

    @property
    def decodes_one_by_one(self) -> bool:
        return True

    @property
    def decoded_bytes(self) -> int:
        return math.prod(self.spec.size) * self.spec.channels * self.dtype.size
