"""Keeps a label or weight (a target) from being trained on as a 0 that nobody asked for: a gap's, or padding."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_dsops.messages import warn
from keras_dsops.records.feature_counts import FeatureCounts
from keras_dsops.schema.dtypes import numpy_dtype
from keras_dsops.schema.feature import Origin, is_plain_zero, origin_of
from keras_dsops.schema.lists import Padded, Repeated, item_of
from keras_dsops.schema.plain import FixedLenFeature, FixedLenSequenceFeature
from keras_dsops.schema.schema import Schema, features_of, required_by
from keras_dsops.schema.tensor import Tensor

if TYPE_CHECKING:
    from keras_dsops.schema.inference import SchemaInference


def check_targets(
    schema: Schema,
    labels: Sequence[str],
    weights: Sequence[str],
    batched_by: Collection[str],
    is_packed: bool,
    inference: "SchemaInference",
) -> None:
    features = {feature.name: feature for feature in features_of(schema)}
    kinds = {features[name].spec.kind for name in weights if features[name].is_derived}
    for name in dict.fromkeys([*labels, *weights]):
        feature, spec = features[name], features[name].spec
        if is_packed and name in labels and not (feature.list_length or feature.is_derived):
            raise ValueError(
                f"The label {name!r} has one value a record, but with `Pack` a row holds several records. To learn "
                "one value a record, use `Bucket`."
            )
        if feature.is_derived:
            if name in labels and spec.kind == "next" and not (feature.padding or kinds & {"has_next", "next"}):
                warn(
                    f"The label {name!r} is 0 after a record's last value and on padding, and a loss would train on "
                    f"that. Pass `sample_weight={spec.source + ':has_next'!r}`."
                )
        elif feature.list_length and (isinstance(spec, Padded) or is_packed or name in batched_by):
            has_weights = kinds or any(is_packed or features[weight].list_length for weight in weights)
            if name in labels and not (feature.padding or has_weights):
                warn(
                    f"The label {name!r} is padded with 0, and a loss would train on that. Pass "
                    f"`sample_weight={name + ':mask'!r}`, or pad it with a `value` that the loss ignores."
                )
        elif not ("mask" in kinds and feature.list_length and not feature.is_dense):
            _warn_of_zeros(name, spec, inference, name in required_by(schema))


def is_required(name: str, spec: Any, feature_counts: FeatureCounts) -> bool:
    """Whether a record that lacks this target is at fault, whatever the spec would fill in."""
    if origin_of(spec) is not Origin.INFERRED or feature_counts.is_list(name):
        return False
    if isinstance(spec, Tensor) and not spec.is_flat_list:
        return True
    # Where lengths vary, no values is one more length. Where they do not, it is a gap.
    _, usage = feature_counts.main_usage(name)
    return not _varies(spec) or usage.fewest == usage.most


def may_fill_unasked(spec: Any) -> bool:
    """Whether the spec fills or pads with zeros that the user is not known to have chosen."""
    item = item_of(spec)
    if not isinstance(item, FixedLenFeature | FixedLenSequenceFeature | Tensor):
        return False
    if item.default_value is None:
        return _varies(spec)
    return is_plain_zero(item.default_value) and origin_of(spec) is not Origin.USER


def _warn_of_zeros(name: str, spec: Any, inference: "SchemaInference", required: bool) -> None:
    if not may_fill_unasked(spec):
        return
    feature_counts, is_exact = inference.feature_counts, inference.is_exact
    _, usage = feature_counts.main_usage(name)
    is_bytes_needed = _varies_within_bytes(spec) and isinstance(spec, Tensor) and spec.default_value is None
    missing = 0 if required or is_bytes_needed else feature_counts.missing(name)  # Else the error will say so.
    gaps = f"{name!r} is missing from {missing:,} of {feature_counts.records:,} {'' if is_exact else 'sampled '}records"
    # Neither the steps of a feature list nor the values inside bytes have been counted.
    is_counted = is_exact and not feature_counts.is_list(name) and not _varies_within_bytes(spec)
    may_be_padded = _varies(spec) and (missing or usage.fewest < usage.most or not is_counted)
    if may_be_padded and numpy_dtype(item_of(spec).dtype).kind in "iu":
        advised, no_class = _padded_with_no_class(item_of(spec))
        warn(
            f"The label or weight {name!r} is a list that is padded with 0 where lengths differ, and a loss takes "
            f"that for class 0. {f'{gaps}. ' if missing else ''}"
            f"Pass `features={{**dataset.schema, {name!r}: {advised}}}` "
            f"and give the loss `ignore_class={no_class}`, or pass `sample_weight={name + ':mask'!r}`. To keep the "
            "zeros, write `default_value=0` in that spec."
        )
    elif missing:
        warn(
            f"The label or weight {gaps} of {inference.where}, and is filled with 0, 0.0 or b''. To accept that, pass "
            f"`features={{**dataset.schema, {name!r}: {_spec_text(item_of(spec), 0)}}}`. "
            + (
                "Else remove those records, or mask them with `sample_weight`."
                if _varies(spec)
                else "Without `default_value` such a record is an error, which `on_error=Skip(...)` leaves out."
            )
        )


def _varies(spec: Any) -> bool:
    if isinstance(spec, Repeated):
        return spec.length is None or _varies(spec.item)
    return isinstance(spec, FixedLenSequenceFeature) or (isinstance(spec, Tensor) and spec.varies)


def _varies_within_bytes(spec: Any) -> bool:
    item = item_of(spec)
    return isinstance(item, Tensor) and item.varies and not item.is_flat_list


def _padded_with_no_class(item: Any) -> tuple[str, int]:
    """A spec whose padding is no class, and that padding: -1 wherever it can be held."""
    if not item.dtype.startswith("uint"):
        return _spec_text(item, -1), -1
    if item.is_flat_list:
        return _spec_text(dataclasses.replace(item, dtype="int64"), -1), -1
    largest = np.iinfo(item.dtype).max
    return _spec_text(item, largest), largest


def _spec_text(item: Any, default: int) -> str:
    """The spec with this default, as a user would type it."""
    dtype = item.dtype
    if isinstance(item, Tensor):
        if dtype == "string":
            return "tf.io.RaggedFeature(tf.string)"  # A `Tensor` of strings takes no default.
        return f"keras_dsops.Tensor({dtype!r}, {item.shape}, {item.encoding!r}, default_value={default})"
    value = b"" if dtype == "string" else default
    if isinstance(item, FixedLenFeature):
        return f"tf.io.FixedLenFeature({item.shape}, tf.{dtype}, default_value={value!r})"
    return f"tf.io.FixedLenSequenceFeature({item.shape}, tf.{dtype}, allow_missing=True, default_value={value!r})"
