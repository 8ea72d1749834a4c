"""`Schema`: the features of a data set, and their stored form."""

import base64
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_dsops import storage
from keras_dsops.messages import listing, suggest
from keras_dsops.schema import metadata, targets
from keras_dsops.schema.features.base import Feature, item_of
from keras_dsops.schema.features.derived import Derived
from keras_dsops.schema.features.kinds import JSON_TYPES, feature_of
from keras_dsops.schema.features.tensor import Tensor
from keras_dsops.schema.origins import Origin, origin_of, with_origin
from keras_dsops.schema.requirements import Requirement
from keras_dsops.storage.text import parse_json
from keras_dsops.tables import TextTable

VERSION = 1

_FORMAT = "keras_dsops.Schema"


class Schema(Mapping[str, Any]):
    """A read-only dict from feature name to a `tf.io` spec, or to one of this package's, such as `Image`.

    >>> schema = Schema({"age": tf.io.FixedLenFeature([], tf.int64), "photo": Image(size=64)})
    >>> Schema.from_json(schema.to_json()) == schema
    True

    Args:
        features: The specs.
        feature_lists: The names that are feature lists of a `SequenceExample`.
    """

    def __init__(self, features: Mapping[str, Any], *, feature_lists: Iterable[str] = ()) -> None:
        self._features = {name: normalise(name, feature) for name, feature in features.items()}
        inherited = features.feature_lists if isinstance(features, Schema) else ()
        self.feature_lists: frozenset[str] = frozenset((*feature_lists, *inherited)) & self._features.keys()
        self._required: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Any:
        if name not in self._features:
            raise KeyError(f"The schema has no feature {name!r}. {suggest(str(name), self._features)}")
        return self._features[name]

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schema):
            return NotImplemented
        return canonical(self) == canonical(other)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> TextTable:
        rows = [(feature.name, *describe(feature)) for feature in features_of(self)]
        return TextTable(("feature", "dtype", "shape", ""), rows)

    def select(self, names: Iterable[str]) -> "Schema":
        """The schema of these features alone. One that needs others, such as `"tokens:mask"`, brings them along."""
        features: dict[str, Any] = {}
        for name in [names] if isinstance(names, str) else names:
            derived = Derived.named(name)
            spec = derived if name not in self and derived and derived.source in self else self[name]
            features |= {**self.select(feature_of(name, spec).sources), name: spec}
        return Schema(features, feature_lists=self.feature_lists)

    def to_json(self) -> str:
        if foreign := [feature.name for feature in features_of(self) if not feature.can_be_saved]:
            raise ValueError(
                f"{listing(foreign)} can be decoded only by TFDS, so cannot be saved. `select` the others."
            )
        document = {
            "format": _FORMAT,
            "version": VERSION,
            "features": {name: _encode(feature) for name, feature in self.items()},
            "feature_lists": sorted(self.feature_lists),
        }
        return json.dumps(document, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Schema":
        document = parse_json(text)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError("This JSON is not a schema written by `Schema.save` or `Schema.to_json`.")
        if document.get("version") != VERSION:
            raise ValueError(f"The schema has version {document.get('version')!r}, not {VERSION}. Upgrade keras_dsops.")
        try:
            features = {name: _loaded(_decode(feature)) for name, feature in document["features"].items()}
            return cls(features, feature_lists=document.get("feature_lists", ()))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The schema is malformed ({error!r}). Feature types are {listing(JSON_TYPES)}."
            ) from error

    def save(self, path: storage.Path) -> None:
        with storage.replacing(storage.absolute(storage.normalise(path))) as file:
            file.write(self.to_json().encode() + b"\n")

    @classmethod
    def load(cls, path: storage.Path) -> "Schema":
        """Reads a file written by `save`, or a TF Metadata schema (`.pbtxt`, `.textproto` or `.pb`)."""
        path = storage.normalise(path)
        data = storage.read_document(path)
        try:
            if not path.lower().endswith((".pbtxt", ".textproto", ".txtpb", ".pb")):
                return cls.from_json(data)
            features, lists = metadata.read_metadata(data, is_text=not path.lower().endswith(".pb"))
            return cls(features, feature_lists=lists)
        except ValueError as error:
            raise ValueError(f"Cannot load a schema from {path!r}: {error}") from error


def requiring(schema: Schema, names: Iterable[str]) -> Schema:
    """The schema of one dataset, whose records must all have `names`, even those with a default.

    The specs stay as they are, since saved positions and caches are matched by them. No copy of the schema inherits
    the requirement, so a request to a `ParseExample` made from it may still leave the label out.
    """
    strict = Schema(schema)
    strict._required = frozenset(names)
    return strict


def required_by(schema: Schema) -> frozenset[str]:
    return schema._required


def features_of(schema: Schema) -> list[Feature]:
    features = {name: feature_of(name, spec, name in schema.feature_lists) for name, spec in schema.items()}
    return [feature.linked(features) for feature in features.values()]


def record_requirements(schema: Schema) -> list[Requirement]:
    """What a dataset's records are checked against: more than parsing needs, if a label's default was made up."""
    requirements = (requirement for feature in features_of(schema) for requirement in feature.requirements())
    return [
        dataclasses.replace(requirement, optional=False) if requirement.key in schema._required else requirement
        for requirement in requirements
    ]


def normalise(name: str, spec: Any) -> Any:
    return with_origin(feature_of(name, spec).normalised(), origin_of(spec))


def describe(feature: Feature) -> tuple[str, str, str]:
    """The dtype, the shape in one record, and a remark."""
    shape, remark = feature.describe()
    return feature.dtype.name, shape, ", ".join(filter(None, [remark, "feature list" * feature.is_list]))


def canonical(schema: Schema) -> str:
    """Equal for equal schemas, whatever their order, and even with a default of NaN."""
    features = {name: _encode(feature) for name, feature in schema.items()}
    return json.dumps([features, sorted(schema.feature_lists)], sort_keys=True, default=repr)


def _encode(value: Any) -> Any:
    for name, kind in JSON_TYPES.items():
        if isinstance(value, kind):
            fields = getattr(kind, "_fields", None) or [
                field.name
                for field in dataclasses.fields(kind)
                if not field.metadata.get("optional") or getattr(value, field.name) is not None
            ]
            return {"type": name, **{field: _encode(getattr(value, field)) for field in fields}}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return value.name if isinstance(value, tf.DType) else value


def _loaded(feature: Any) -> Any:
    """JSON does not say who chose a default. Inference makes up only zeros, and only for these two types."""
    item = item_of(feature)
    is_doubtful = isinstance(item, tf.io.FixedLenFeature | Tensor) and targets.is_plain_zero(item.default_value)
    return with_origin(feature, Origin.UNKNOWN) if is_doubtful else feature


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "base64" in value:
        return base64.b64decode(value["base64"])
    return JSON_TYPES[value["type"]](**{field: _decode(item) for field, item in value.items() if field != "type"})
