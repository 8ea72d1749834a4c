"""The kinds of feature. A new one is a file in this package, and an entry here."""

from typing import Any

from keras_dsops.schema.features.base import Encoded, Feature, Repeated
from keras_dsops.schema.features.boxes import BoxesFeature
from keras_dsops.schema.features.class_label import ClassLabel, ClassLabelFeature
from keras_dsops.schema.features.composite import Ragged, Sparse
from keras_dsops.schema.features.delegated import DelegatedFeature
from keras_dsops.schema.features.dense import Fixed, PaddedSteps
from keras_dsops.schema.features.derived import DerivedFeature
from keras_dsops.schema.features.image import ImageFeature
from keras_dsops.schema.features.mask import MaskFeature
from keras_dsops.schema.features.padded import Padded, PaddedFeature
from keras_dsops.schema.features.repeated import RepeatedFeature
from keras_dsops.schema.features.tensor import TensorFeature

_KINDS: list[type[Feature]] = [
    Fixed,
    PaddedSteps,
    Ragged,
    Sparse,
    ImageFeature,
    MaskFeature,
    BoxesFeature,
    TensorFeature,
    DelegatedFeature,
    DerivedFeature,
]

# The classes that schema JSON can name.
JSON_TYPES = {
    spec_type.__name__: spec_type
    for kind in list[type[Feature]]([*_KINDS, RepeatedFeature, PaddedFeature, ClassLabelFeature])
    if kind is not DelegatedFeature
    for spec_type in (*kind.spec_types, *kind.part_types)
}


def feature_of(name: str, spec: Any, is_list: bool = False) -> Feature:
    if not isinstance(name, str):
        raise TypeError(f"Feature names must be strings. Received: {name!r}")
    if isinstance(spec, Repeated) and isinstance(item := feature_of(name, spec.feature, is_list), Encoded):
        return RepeatedFeature(name, spec, is_list, item=item)
    if isinstance(spec, Padded):
        return PaddedFeature(name, spec, is_list, stored=feature_of(name, spec.stored_as, is_list))
    if isinstance(spec, ClassLabel):
        return ClassLabelFeature(name, spec, is_list, stored=feature_of(name, spec.stored_as, is_list))
    for kind in _KINDS:
        if isinstance(spec, kind.spec_types):
            return kind(name, spec, is_list)
    raise TypeError(f"Feature {name!r} must be a spec such as `tf.io.FixedLenFeature`. Received: {spec!r}")
