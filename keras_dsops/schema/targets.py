"""Keeps a label or weight (a target) from being trained on as a 0 that nobody asked for: a gap's, or padding."""

from collections.abc import Sequence
from typing import Any

from keras_dsops.records.feature_counts import FeatureCounts
from keras_dsops.schema.feature import Feature, Origin, origin_of
from keras_dsops.schema.lists import Padded, Repeated, item_of
from keras_dsops.schema.plain import FixedLenSequenceFeature
from keras_dsops.schema.tensor import Tensor


def check_packed_labels(features: Sequence[Feature], labels: Sequence[str]) -> None:
    for feature in features:
        if feature.name in labels and not (feature.list_length or feature.is_derived):
            raise ValueError(
                f"The label {feature.name!r} has one value a record, but with `Pack` a row holds several records. To "
                "learn one value a record, use `Bucket`."
            )


def is_required(name: str, spec: Any, feature_counts: FeatureCounts) -> bool:
    """Whether a record that lacks this target is at fault, whatever the spec would fill in."""
    if origin_of(spec) is Origin.USER or feature_counts.is_list(name):
        return False
    if isinstance(spec, Tensor) and not spec.is_flat_list:
        return True
    # Where lengths vary, no values is one more length. Where they do not, it is a gap.
    _, usage = feature_counts.main_usage(name)
    return not _varies(spec) or usage.fewest == usage.most


def _varies(spec: Any) -> bool:
    if isinstance(spec, Repeated):
        return spec.length is None or _varies(spec.item)
    return isinstance(spec, FixedLenSequenceFeature) or (isinstance(spec, Tensor) and spec.varies)


def has_chosen_padding(feature: Feature) -> bool:
    """Whether the user said what this list is padded with. `ClassLabel`'s -1 counts."""
    spec = feature.spec
    if feature.is_derived:
        return spec.kind != "next" or has_chosen_padding(feature.inner)
    if isinstance(spec, Padded):
        return spec.value is not None
    has_default = getattr(item_of(spec), "default_value", None) is not None
    return bool(feature.padding) or (has_default and origin_of(spec) is not Origin.INFERRED)
