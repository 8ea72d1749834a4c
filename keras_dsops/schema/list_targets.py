"""Keeps the padding of a label from being trained on unasked."""

from collections.abc import Sequence

from keras_dsops.messages import warn
from keras_dsops.options import Bucket, Pack, names_of_lists
from keras_dsops.schema.features.base import Feature
from keras_dsops.schema.features.derived import Derived
from keras_dsops.schema.features.padded import Padded
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.schema.schema import Schema, features_of, required_by
from keras_dsops.schema.targets import warn_of_zeros


def check_targets(
    schema: Schema,
    labels: Sequence[str],
    weights: Sequence[str],
    batching: Bucket | Pack | None,
    inference: SchemaInference,
) -> None:
    features, is_packed = {feature.name: feature for feature in features_of(schema)}, isinstance(batching, Pack)
    kinds = {spec.kind for name in weights if isinstance(spec := schema[name], Derived)}
    for name in dict.fromkeys([*labels, *weights]):
        feature, spec = features[name], schema[name]
        if is_packed and name in labels:
            _refuse_one_value_a_record(feature)
        if isinstance(spec, Derived):
            if name in labels and spec.kind == "next" and not (feature.padding or kinds & {"has_next", "next"}):
                warn(
                    f"The label {name!r} is 0 after a record's last value and on padding, and a loss would train on "
                    f"that. Pass `sample_weight={spec.source + ':has_next'!r}`."
                )
        elif feature.list_length and (isinstance(spec, Padded) or is_packed or name in names_of_lists(batching)):
            has_weights = kinds or any(is_packed or features[weight].list_length for weight in weights)
            if name in labels and not (feature.padding or has_weights):
                warn(
                    f"The label {name!r} is padded with 0, and a loss would train on that. Pass "
                    f"`sample_weight={name + ':mask'!r}`, or pad it with a `value` that the loss ignores."
                )
        elif not ("mask" in kinds and feature.list_length and not feature.is_dense):
            required = name in required_by(schema)
            warn_of_zeros(
                name,
                spec,
                inference.feature_counts,
                is_exact=inference.is_exact,
                required=required,
                where=inference.where,
            )


def _refuse_one_value_a_record(label: Feature) -> None:
    if not (label.list_length or isinstance(label.spec, Derived)):
        raise ValueError(
            f"The label {label.name!r} has one value a record, but with `Pack` a row holds several records. To learn "
            "one value a record, use `Bucket`."
        )
