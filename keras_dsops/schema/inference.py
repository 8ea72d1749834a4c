"""Chooses a spec for each feature from a survey, and fills in what a user's spec leaves open."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

from keras_dsops.messages import DataError, close_matches, listing, suggest, warn
from keras_dsops.schema import specs, wire
from keras_dsops.schema.features import LIST_ENCODING_OF, LIST_ENCODINGS, Image, Repeated, Tensor
from keras_dsops.schema.needs import DTYPES, has_default, needs_of
from keras_dsops.schema.schema import Schema, normalise
from keras_dsops.schema.survey import Survey

_FILL = {tf.int64: 0, tf.float32: 0.0, tf.string: b""}


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known of the data.

    Attributes:
        survey: Of all records if `is_exact`, else of a sample.
        stored: The schema that was written with the data, if any.
        is_described: Whether `stored` is complete and to be believed, as TFDS's metadata is.
        first_bytes: From a key to its first value, and where that was found.
        where: The files, for messages.
    """

    survey: Survey
    is_exact: bool
    stored: Schema
    is_described: bool
    first_bytes: Callable[[str], tuple[bytes, str]]
    where: str

    def available(self) -> list[str]:
        """The features that can be inferred. Warns of the others."""
        if self.is_described:
            return list(self.stored)
        names = self.survey.names
        known = [name for name in names if name in self.stored or self.survey.main_usage(name)[0] != wire.UNSET]
        if untyped := sorted(set(names) - set(known)):
            warn(f"No record gives a value for {listing(untyped)}, so there is no dtype to infer. Left out.")
        if hidden := [name for name in names if self.survey.is_list(name) and (name, False) in self.survey.features]:
            warn(f"{listing(hidden)} names both a context feature and a feature list. The list is read.")
        return known

    def infer(self, name: str, is_target: bool = False) -> Any:
        """A label or weight (`is_target`) gets no default, since a made-up one would be trained on."""
        if (stored := self._stored_spec(name, is_target)) is not None:
            return self.complete(name, stored)
        if not self.survey.has(name):
            raise self._unknown(name)
        kind, usage = self.survey.main_usage(name)
        if kind == wire.UNSET:
            raise DataError(
                f"Feature {name!r} has no value in any record of {self.where}, so its dtype is unknown. "
                "Give it a spec in `features`, such as `tf.io.FixedLenFeature([], tf.float32, 0.0)`."
            )
        dtype, shape = DTYPES[kind], [usage.most] if usage.most > 1 else []
        is_fixed, is_everywhere = usage.fewest == usage.most, not self.survey.missing(name)
        if self.survey.is_list(name):
            if is_fixed or not usage.filled:
                return tf.io.FixedLenSequenceFeature(shape, dtype, allow_missing=True)
            return Tensor(dtype, (None, None), LIST_ENCODING_OF[dtype])
        if is_fixed and (is_target or (is_everywhere and (shape or self.is_exact))):
            return tf.io.FixedLenFeature(shape, dtype)
        if is_fixed and not shape:
            return tf.io.FixedLenFeature([], dtype, _FILL[dtype])
        return tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)

    def complete(self, name: str, feature: Any) -> Any:
        """Tells an `Image`'s size and a `Tensor`'s encoding from the data, and whether there are several."""
        if isinstance(feature, Repeated):
            return Repeated(self._complete_item(name, feature.feature), feature.length)
        if not isinstance(feature, Image | Tensor):
            return feature
        feature = self._complete_item(name, feature)
        _, usage = self.survey.main_usage(name)
        if isinstance(feature, Tensor) and feature.encoding in LIST_ENCODINGS:
            return feature
        if self.survey.is_list(name):
            return Repeated(feature, None)
        return Repeated(feature, usage.most if usage.fewest == usage.most else None) if usage.most > 1 else feature

    def _complete_item(self, name: str, feature: Image | Tensor) -> Image | Tensor:
        kind, usage = self.survey.main_usage(name)
        has_bytes = kind == wire.BYTES and usage.filled
        if isinstance(feature, Image):
            if feature.size is not None:
                return feature
            # Without bytes to look at, any size will do: the check of the records reports the cause.
            size = self._image_size(name) if has_bytes else (1, 1)
            return dataclasses.replace(feature, size=size, resize="none")
        written = self.stored.get(name)
        if isinstance(written, Tensor) and written.encoding == "raw" and written.dtype != feature.dtype:
            raise DataError(
                f"Feature {name!r} was written as raw {written.dtype}, whose bytes cannot be read as {feature.dtype}. "
                "Leave it to be inferred, and cast it in `transform`."
            )
        if feature.encoding:
            return feature
        if has_bytes and _is_tensor_proto(self.first_bytes(name)[0]):
            return dataclasses.replace(feature, encoding="serialized")
        if feature.dtype == "string":
            return dataclasses.replace(feature, encoding="bytes_list")
        return dataclasses.replace(feature, encoding=LIST_ENCODING_OF[DTYPES[kind]] if kind > wire.BYTES else "raw")

    def _image_size(self, name: str) -> tuple[int, int]:
        value, where = self.first_bytes(name)
        try:
            return tuple(tf.io.decode_image(value, expand_animations=False).shape[:2])
        except tf.errors.InvalidArgumentError as error:
            raise DataError(
                f"{where}: feature {name!r} is not a JPEG, PNG, GIF or BMP image that can be decoded; it starts "
                f"with {value[:12]!r}. For raw pixels use `Tensor`; else re-encode or remove the record."
            ) from error

    def _stored_spec(self, name: str, is_target: bool) -> Any:
        stored = self.stored.get(name)
        if stored is None or self.is_described:
            return stored
        if not self._fits(name, stored):
            return None
        # Only inference knows what to do about gaps, and only a `Tensor` says more than inference could.
        has_gaps = self.survey.has(name) and self.survey.missing(name) > 0
        if not isinstance(stored, Tensor):
            is_grid = (
                not is_target
                and len(getattr(stored, "shape", ())) > 0
                and not isinstance(stored, tf.io.FixedLenFeature)
            )
            return None if has_gaps and not is_grid else stored
        _, usage = self.survey.main_usage(name)
        if is_target and has_gaps and stored.encoding in LIST_ENCODINGS and usage.fewest == usage.most:
            stored = dataclasses.replace(
                stored, shape=[size or usage.most // stored.step_size for size in stored.shape]
            )
        return dataclasses.replace(stored, default_value=0 if has_gaps and not is_target else None)

    def _fits(self, name: str, feature: Any) -> bool:
        """A stored spec counts only while most of the data still agrees with it."""
        kind, usage = self.survey.main_usage(name)
        need = needs_of(name, feature, name in self.stored.feature_lists)[-1]
        fits_count = not (need.size and usage.filled) or usage.fewest <= need.size <= usage.most
        return kind == wire.UNSET or (DTYPES[kind] == need.dtype and fits_count)

    def _unknown(self, name: str) -> DataError:
        scope = "record" if self.is_exact else "sampled record"
        hint = suggest(name, self.survey.names or list(self.stored))
        return DataError(f"Feature {name!r} is in no {scope} of {self.where}. {hint}")

    def choose(self, given: Mapping[str, Any], names: Iterable[str], targets: Collection[str] = ()) -> Schema:
        """The schema for `names`: the `given` spec where there is one, else an inferred one."""
        features, lists = {}, set()
        for name in names:
            keys = [name]
            if name in given:
                feature = normalise(name, given[name])
                keys = list(specs.stored_parts(name, feature))
                self._check_present(keys, feature, given)
                features[name] = self.complete(name, feature)
            else:
                features[name] = self.infer(name, name in targets)
            is_known_list = any(name in getattr(known, "feature_lists", ()) for known in (given, self.stored))
            if self.survey.is_list(keys[-1]) or (is_known_list and (name, False) not in self.survey.features):
                lists.add(name)
        return Schema(features, feature_lists=lists)

    def _check_present(self, keys: list[str], feature: Any, given: Mapping[str, Any]) -> None:
        required = isinstance(feature, Image | Tensor | tf.io.FixedLenFeature) and not has_default(feature)
        for key in keys:
            if self.survey.has(key) or key in self.stored:
                continue
            if required:
                raise self._unknown(key)
            # A schema describes a whole data set, so a rare feature may be absent from this part.
            if not isinstance(given, Schema):
                if close_matches(key, set(self.survey.names) - set(given), cutoff=0.8):
                    raise self._unknown(key)
                warn(f"{self._unknown(key)} It will be empty, or its default.")


def _is_tensor_proto(value: bytes) -> bool:
    """Random bytes hardly ever come back unchanged from a round trip that drops unknown fields."""
    try:
        proto = tensor_pb2.TensorProto.FromString(value)
    except DecodeError:
        return False
    proto.DiscardUnknownFields()
    return bool(proto.dtype) and proto.HasField("tensor_shape") and proto.SerializeToString() == value
