"""Keeps a label or weight (a target) from being trained on as a 0 that nobody asked for."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_dsops.messages import warn
from keras_dsops.records.feature_counts import FeatureCounts
from keras_dsops.schema.features.base import Repeated, item_of
from keras_dsops.schema.features.tensor import LIST_ENCODINGS, Tensor
from keras_dsops.schema.origins import Origin, origin_of


def is_required(name: str, feature: Any, feature_counts: FeatureCounts) -> bool:
    """Whether a record that lacks this target is at fault, whatever the spec would fill in."""
    if origin_of(feature) is not Origin.INFERRED or feature_counts.is_list(name):
        return False
    if isinstance(feature, Tensor) and feature.encoding not in LIST_ENCODINGS:
        return True
    # Where lengths vary, no values is one more length. Where they do not, it is a gap.
    _, usage = feature_counts.main_usage(name)
    return not _varies(feature) or usage.fewest == usage.most


def may_fill_unasked(feature: Any) -> bool:
    """Whether the spec fills or pads with zeros that the user is not known to have chosen."""
    item = item_of(feature)
    if not isinstance(item, tf.io.FixedLenFeature | tf.io.FixedLenSequenceFeature | Tensor):
        return False
    if item.default_value is None:
        return _varies(feature)
    return is_plain_zero(item.default_value) and origin_of(feature) is not Origin.USER


def is_plain_zero(default: Any) -> bool:
    """Whether it is a default that this package could have made up."""
    return default in (0, b"")


def warn_of_zeros(
    name: str, feature: Any, feature_counts: FeatureCounts, *, is_exact: bool, required: bool, where: str
) -> None:
    if not may_fill_unasked(feature):
        return
    _, usage = feature_counts.main_usage(name)
    is_bytes_needed = _varies_within_bytes(feature) and isinstance(feature, Tensor) and feature.default_value is None
    missing = 0 if required or is_bytes_needed else feature_counts.missing(name)  # Else the error will say so.
    gaps = f"{name!r} is missing from {missing:,} of {feature_counts.records:,} {'' if is_exact else 'sampled '}records"
    # A survey counts neither the steps of a feature list nor the values inside bytes.
    is_counted = is_exact and not feature_counts.is_list(name) and not _varies_within_bytes(feature)
    may_be_padded = _varies(feature) and (missing or usage.fewest < usage.most or not is_counted)
    if may_be_padded and tf.as_dtype(item_of(feature).dtype).is_integer:
        spec, no_class = _padded_with_no_class(item_of(feature))
        warn(
            f"The label or weight {name!r} is a list that is padded with 0 where lengths differ, and a loss takes "
            f"that for class 0. {f'{gaps}. ' if missing else ''}Pass `features={{**dataset.schema, {name!r}: {spec}}}` "
            f"and give the loss `ignore_class={no_class}`, or pass `sample_weight={name + ':mask'!r}`. To keep the "
            "zeros, write `default_value=0` in that spec."
        )
    elif missing:
        warn(
            f"The label or weight {gaps} of {where}, and is filled with 0, 0.0 or b''. To accept that, pass "
            f"`features={{**dataset.schema, {name!r}: {_spec_text(item_of(feature), 0)}}}`. "
            + (
                "Else remove those records, or mask them with `sample_weight`."
                if _varies(feature)
                else "Without `default_value` such a record is an error, which `on_error=Skip(...)` leaves out."
            )
        )


def _varies(feature: Any) -> bool:
    if isinstance(feature, Repeated):
        return feature.length is None or _varies(feature.feature)
    return isinstance(feature, tf.io.FixedLenSequenceFeature) or (isinstance(feature, Tensor) and feature.varies)


def _varies_within_bytes(feature: Any) -> bool:
    item = item_of(feature)
    return isinstance(item, Tensor) and item.varies and item.encoding not in LIST_ENCODINGS


def _padded_with_no_class(item: Any) -> tuple[str, int]:
    """A spec whose padding is no class, and that padding: -1 wherever it can be held."""
    dtype = tf.as_dtype(item.dtype)
    if not dtype.is_unsigned:
        return _spec_text(item, -1), -1
    if item.encoding in LIST_ENCODINGS:
        return _spec_text(dataclasses.replace(item, dtype="int64"), -1), -1
    return _spec_text(item, dtype.max), dtype.max


def _spec_text(item: Any, default: int) -> str:
    """The spec with this default, as a user would type it."""
    dtype = tf.as_dtype(item.dtype)
    if isinstance(item, Tensor):
        if dtype == tf.string:
            return "tf.io.RaggedFeature(tf.string)"  # A `Tensor` of strings takes no default.
        return f"keras_dsops.Tensor({dtype.name!r}, {item.shape}, {item.encoding!r}, default_value={default})"
    value = b"" if dtype == tf.string else default
    if isinstance(item, tf.io.FixedLenFeature):
        return f"tf.io.FixedLenFeature({item.shape}, tf.{dtype.name}, default_value={value!r})"
    return f"tf.io.FixedLenSequenceFeature({item.shape}, tf.{dtype.name}, allow_missing=True, default_value={value!r})"
