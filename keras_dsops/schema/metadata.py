"""Reads a TF Metadata schema, as TFX and TensorFlow Data Validation write them."""

from typing import Any

from google.protobuf import message, text_format

from keras_dsops.messages import listing
from keras_dsops.schema.feature import Origin, with_origin
from keras_dsops.schema.plain import FixedLenFeature, list_of
from keras_dsops.schema.tensor import LIST_ENCODING_OF, Tensor

_DTYPES = {"INT": "int64", "FLOAT": "float32", "BYTES": "string"}
_FEATURE_LISTS = "##SEQUENCE##"
_UNUSED_STAGES = ("DEPRECATED", "PLANNED", "ALPHA", "DEBUG_ONLY", "DISABLED", "VALIDATION_DERIVED")


def read_metadata(data: bytes, is_text: bool) -> tuple[dict[str, Any], list[str]]:
    """The features, and the names of those that are feature lists."""
    proto = _schema_pb2().Schema()
    try:
        if is_text:
            text_format.Parse(data.decode("utf-8-sig"), proto, allow_unknown_field=True)
        else:
            proto.ParseFromString(data)
    except (text_format.ParseError, message.DecodeError) as error:
        raise ValueError(f"it is not a TF Metadata schema ({error}).") from error
    except RecursionError:
        raise ValueError("it is nested too deeply to be a TF Metadata schema. Write it again.") from None
    used = list(filter(_is_used, proto.feature))
    steps = [step for feature in used if feature.name == _FEATURE_LISTS for step in feature.struct_domain.feature]
    steps = list(filter(_is_used, steps))
    features = {feature.name: _spec(feature) for feature in used if _dtype(feature)}
    lists = {feature.name: _list_spec(feature) for feature in steps if _dtype(feature)}
    if untyped := [f.name for f in (*used, *steps) if not _dtype(f) and f.name != _FEATURE_LISTS]:
        raise ValueError(
            f"it gives no type that records can hold for {listing(untyped)}. In the schema, give each the `type` INT, "
            "FLOAT or BYTES, or mark it `deprecated: true` to leave it out."
        )
    if clashes := sorted(features.keys() & lists.keys()):
        raise ValueError(
            f"it has both a context feature and a feature list named {listing(clashes)}, and a `Schema` has one "
            "feature for each name. In the schema, mark the one that you do not need `deprecated: true`."
        )
    if not (features or lists):
        raise ValueError("it describes no features.")
    # TF Metadata has no defaults, so any in these specs are this package's.
    return {name: with_origin(spec, Origin.INFERRED) for name, spec in (features | lists).items()}, list(lists)


def _schema_pb2() -> Any:
    """Imported only when needed, since some of its versions cannot be imported beside some of TensorFlow's."""
    try:
        from tensorflow_metadata.proto.v0 import schema_pb2
    except Exception as error:  # For code from a newer protobuf, protobuf raises an error type of its own.
        raise ImportError(
            f"Loading a TF Metadata schema needs tensorflow-metadata, which cannot be imported ({error}). Install a "
            "version that suits your protobuf: with TensorFlow 2.19, `pip install 'tensorflow-metadata<1.18'`."
        ) from error
    return schema_pb2


def _is_used(feature: Any) -> bool:
    """A derived feature is computed for validation alone, and is not in the records."""
    stage = _schema_pb2().LifecycleStage.Name(feature.lifecycle_stage)
    return not (feature.deprecated or stage in _UNUSED_STAGES or feature.HasField("validation_derived_source"))


def _dtype(feature: Any) -> str:
    return _DTYPES.get(_schema_pb2().FeatureType.Name(feature.type), "")


def _spec(feature: Any) -> Any:
    dtype, count = _dtype(feature), feature.value_count
    shape = [dimension.size for dimension in feature.shape.dim] if feature.HasField("shape") else None
    if shape is None and count.max and count.max in (1, count.min):
        shape = [count.max]
    is_everywhere = feature.presence.min_fraction >= 1 and (feature.HasField("shape") or count.min > 0)
    shape = [] if shape == [1] else shape
    if shape is not None and all(size > 0 for size in shape) and (is_everywhere or not shape):
        return FixedLenFeature(shape, dtype, None if is_everywhere else b"" if dtype == "string" else 0)
    return list_of(dtype)


def _list_spec(feature: Any) -> Any:
    dtype, counts = _dtype(feature), feature.value_counts.value_count
    if len(counts) == 2 and 0 < counts[1].min == counts[1].max:
        return list_of(dtype, [counts[1].max] if counts[1].max > 1 else [])
    return Tensor(dtype, (None, None), LIST_ENCODING_OF[dtype])
