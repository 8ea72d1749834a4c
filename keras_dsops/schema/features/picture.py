"""What images and masks have in common: each is decoded, cut to a region, resized, padded and mirrored."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import check_int
from keras_dsops.ops import internals, stages
from keras_dsops.ops.common import require, scope_for
from keras_dsops.records.columns import Values
from keras_dsops.schema.features import geometry
from keras_dsops.schema.features.base import Encoded, Feature, Repeated
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.headers import declared_sizes
from keras_dsops.schema.requirements import Requirement

MAX_SIDE = 2**14


def checked_size(size: Any) -> tuple[int, ...] | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, list | tuple) else [size] * 2
    if len(sides) != 2:
        raise ValueError(f"`size` must be (height, width). Received: size={size!r}")
    return tuple(check_int("size", side, 1, MAX_SIDE) for side in sides)


def check_name(argument: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"`{argument}` must be the name of a feature. Received: {name!r}")


def leader_in(features: Mapping[str, Feature], follower: str, like: str) -> "Picture":
    leader = features[like].decoder if like in features else None
    if not (isinstance(leader, Picture) and leader.can_lead):
        raise ValueError(
            f"Feature {follower!r} is `like={like!r}`, so `features` must give {like!r} an `Image` that is not itself "
            "`like` another."
        )
    return leader


@dataclasses.dataclass(frozen=True)
class Picture(Encoded):
    """If its spec is `like` an image, `features_of` makes that its `leader`."""

    leader: "Picture | None" = dataclasses.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def own_geometry(self) -> Any:
        """An `Image` that says how it is cropped and resized if it has no leader."""

    @property
    @abc.abstractmethod
    def channels(self) -> int: ...

    @abc.abstractmethod
    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        """Decodes the region of one picture, at the size `inner`. `is_whole` says that the region is the frame."""

    @abc.abstractmethod
    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        """A batch of them, which fails if their headers show that they would be misread."""

    @property
    def can_lead(self) -> bool:
        return False

    @property
    def fill(self) -> int:
        return 0

    @property
    def kept_dtype(self) -> tf.DType:
        """Of its pixels after `prescale`."""
        return tf.uint16

    @property
    def geometry(self) -> Any:
        return (self.leader or self).own_geometry

    @property
    def size(self) -> tuple[int, int] | None:
        """`None` if each batch has its own."""
        return self.spec.size or self.geometry.size

    @property
    def sources(self) -> list[str]:
        return [self.spec.like] if self.spec.like else []

    def linked(self, features: Mapping[str, Feature]) -> "Picture":
        return (
            dataclasses.replace(self, leader=leader_in(features, self.name, self.spec.like)) if self.sources else self
        )

    def requirements(self) -> list[Requirement]:
        if self.size is None and not self.spec.like and self.geometry.resize != "keep":
            raise ValueError(f"Feature {self.name!r} needs a `size`, since there is no data to tell it from.")
        return [Requirement(self.name, tf.string, self.is_list, 1, optional=self.is_list)]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return self.decode(self.encoded(parsed))

    def decode(self, encoded: tf.Tensor) -> Any:
        """On their own, and with nothing random. In a dataset, a `ImageGroup` places them."""
        return self.placed(encoded, geometry.placements(self.geometry, self.frames(encoded), None), False)

    def frames(self, encoded: tf.Tensor) -> tf.Tensor:
        """As in `Placement`."""
        sizes, resize = declared_sizes(self.name, encoded), self.geometry.resize
        if self.leader or resize not in ("none", "keep"):
            return geometry.frames_of(self.geometry, sizes)
        expected = sizes[:1] if resize == "keep" else tf.constant([self.size])
        fits = tf.reduce_all(sizes == expected, 1)
        shown = tf.as_string(tf.concat([expected, sizes[~fits][:1], tf.zeros([2, 2], tf.int32)], 0))
        first, other = (tf.strings.reduce_join(shown[row], separator=", ") for row in (0, 1))
        fix = f"). Pass `{type(self.spec).__name__.removeprefix('Unconverted')}(size=(height, width))` to resize them."
        with require(fits, f"Feature {self.name!r} has images of differing sizes: (", first, ") and (", other, fix):
            return tf.identity(sizes)

    def placed(self, encoded: tf.Tensor, places: Placement, is_random: bool) -> tf.Tensor:
        """From `[n]` strings to `[n, height, width, channels]`."""
        spec = self.geometry
        is_whole = spec.resize != "crop" and not (is_random and spec.is_cropped_at_random)

        def place_one(one: tf.Tensor, place: Placement) -> tf.Tensor:
            if spec.prescale:
                return self.placed_pixels(self.prescaled(one, place.frame), place, is_random)
            return self._finished(self.resized_part(one, place, is_whole), place, is_random)

        return self.map(place_one, self.checked(encoded), places.in_target(self.spec.size if self.leader else None))

    def map(self, function: Callable[..., tf.Tensor], *rows: Any) -> tf.Tensor:
        def named(*row: Any) -> tf.Tensor:
            with scope_for(self.name, "cannot_be_decoded__re-encode_or_remove_the_record"):
                return function(*row)

        with internals.tracing(own_code=True):
            return stages.map_rows(named, *rows)

    def prescaled(self, encoded: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
        whole = Placement(frame, tf.zeros_like(frame), frame, frame, frame, tf.constant(False))
        return _rounded(self.resized_part(encoded, whole, True), self.kept_dtype)

    def placed_pixels(self, pixels: tf.Tensor, place: Placement, is_random: bool) -> tf.Tensor:
        return self._finished(self.resized(self.cut(pixels, place), place.inner), place, is_random)

    def cut(self, pixels: tf.Tensor, place: Placement) -> tf.Tensor:
        own = place.in_frame(tf.shape(pixels)[:2])
        part = tf.slice(pixels, tf.concat([own.corner, [0]], 0), tf.concat([own.region, [self.channels]], 0))
        return tf.ensure_shape(part, [None, None, self.channels])

    def _finished(self, part: tf.Tensor, place: Placement, is_random: bool) -> tf.Tensor:
        picture = _rounded(part, self.dtype)
        if self.geometry.resize == "pad":
            margins = tf.stack([place.margin, place.target - place.inner - place.margin], 1)
            picture = tf.pad(picture, tf.concat([margins, [[0, 0]]], 0), constant_values=self.fill)
        picture = tf.ensure_shape(picture, self.item_shape)
        if not (is_random and self.geometry.random_flip):
            return picture
        return tf.cond(place.is_mirrored, lambda: tf.reverse(picture, [1]), lambda: picture)

    def fault_in(self, value: bytes) -> str | None:
        try:
            self._decode_one(np.array([value], object))
        except tf.errors.OpError as error:
            if own := re.search(r"assertion failed: \[F(.*)\.\]", error.message):
                return f"f{own[1]}"
            return f"feature {self.name!r} cannot be decoded; it is cut short or damaged, or unusual. Encode it again"
        return None

    @functools.cached_property
    def _decode_one(self) -> Any:
        decode = tf.function(lambda encoded: self.decode(encoded), autograph=False)
        with tf.init_scope(), tf.device("CPU"):
            return decode.get_concrete_function(tf.TensorSpec([1], tf.string))

    def as_array(self, values: Values) -> np.ndarray:
        return values.rows([], None)

    @property
    def item_shape(self) -> tuple[int | None, ...]:
        return (*(self.size or (None, None)), self.channels)

    def list_spec(self) -> Any:
        return Repeated(self.spec, None)

    @property
    def is_dense(self) -> bool:
        return self.size is not None

    @property
    def is_random(self) -> bool:
        return bool(self.geometry.is_cropped_at_random or self.geometry.random_flip)

    @property
    def decodes_one_by_one(self) -> bool:
        return True

    @property
    def decoded_bytes(self) -> int:
        return math.prod(self.size or ()) * self.channels * self.dtype.size


def _rounded(pixels: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(pixels + 0.5 if pixels.dtype.is_floating and not dtype.is_floating else pixels, dtype)
