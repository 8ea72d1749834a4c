"""Features that are decoded after parsing."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.messages import check_choice, check_int
from keras_dsops.schema.specs import MAX_VALUES

LIST_ENCODINGS = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
LIST_ENCODING_OF = {dtype: encoding for encoding, dtype in LIST_ENCODINGS.items()}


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
        random_flip: Mirror half of the images. Both follow the seed, change each epoch, and apply only to shuffled
            datasets that are not a validation subset: never in a layer or an exported model.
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


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array of any dtype, stored as bytes or as a flat list.

    >>> features = {"pixels": Tensor("float32", (28, 28)), "audio": Tensor("int16", (None,), "raw")}

    Args:
        dtype: The dtype delivered. An integer that does not fit it is an error.
        shape: The shape in one record. The first size may be `None`: it is padded to the batch's longest.
        encoding: `"raw"` (little-endian bytes), `"serialized"` (`tf.io.serialize_tensor`), `"int64_list"`,
            `"float_list"` or `"bytes_list"`. `None`: told from the data.
        default_value: A number that fills the tensor of a record that lacks it, and pads a size that varies.
            `None`: padding is 0, and a missing tensor is an error unless it is a list of varying length.
    """

    dtype: Any
    shape: Any = ()
    encoding: str | None = None
    _: dataclasses.KW_ONLY
    default_value: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", tf.as_dtype(self.dtype).name)
        sizes = [self.shape] if isinstance(self.shape, int) else self.shape
        shape = tuple(None if size in (None, -1) else check_int("shape", size, 1, MAX_VALUES) for size in sizes)
        object.__setattr__(self, "shape", shape)
        if None in shape[1:] and shape != (None, None):
            raise ValueError(f"Only the first size of a `Tensor` may be unknown. Received: shape={shape}")
        check_int("the size of `shape`", self.step_size, 1, MAX_VALUES)
        check_choice("encoding", self.encoding, (None, "raw", "serialized", *LIST_ENCODINGS))
        if self.encoding not in (None, "serialized") and (self.dtype == "string") != (self.encoding == "bytes_list"):
            raise ValueError(f"A `Tensor` of {self.dtype} cannot have the encoding {self.encoding!r}.")
        if self.default_value is not None and (
            self.dtype == "string" or not isinstance(self.default_value, int | float)
        ):
            raise ValueError(f"`default_value` must be a number, for a numeric dtype. Received: {self.default_value!r}")
        dtype, default = tf.as_dtype(self.dtype), self.default_value
        if default and dtype.is_integer and not (dtype.min <= default <= dtype.max and default == int(default)):
            raise ValueError(f"{self.dtype} cannot hold `default_value={default!r}`. Choose another dtype or default.")

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def step_shape(self) -> list[int]:
        return [size for size in self.shape if size is not None]

    @property
    def step_size(self) -> int:
        return math.prod(self.step_shape)


@dataclasses.dataclass(frozen=True)
class Repeated:
    """Several images or encoded tensors in one record: always `length`, or any number if that is `None`."""

    feature: Image | Tensor
    length: int | None


def item_of(feature: Any) -> Any:
    """What is repeated, or else the feature itself."""
    return feature.feature if isinstance(feature, Repeated) else feature


@dataclasses.dataclass(frozen=True)
class Delegated:
    """A value that another library's function decodes from the whole record. `origin` says what it is."""

    spec: Any
    origin: str
    decode: Callable[[tf.Tensor], Any] = dataclasses.field(compare=False, repr=False)

    @property
    def dtype(self) -> tf.DType:
        return self.spec.dtype
