"""The names of a `ClassLabel`'s classes, and the records whose classes or boxes do not fit."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_dsops.catalog.columns import Catalog, Part, length_key
from keras_dsops.catalog.exclusion import without_faults
from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.lengths import Lengths
from keras_dsops.catalog.shards import Shard, describe_files
from keras_dsops.features.boxes import BoxesFeature
from keras_dsops.features.class_label import MAX_CLASSES, ClassLabelFeature
from keras_dsops.messages import DataError, listing
from keras_dsops.schema.schema import Schema, features_of, required_by, requiring


def with_class_names(catalog: Catalog, schema: Schema, shards: Sequence[Shard]) -> Schema:
    """Gives each `ClassLabel` that has no names the sorted values of these records."""
    named = {
        label.name: dataclasses.replace(label.spec, names=_names_in(catalog, label, shards))
        for label in _class_labels(schema)
        if label.spec.names is None
    }
    return (
        requiring(Schema({**schema, **named}, feature_lists=schema.feature_lists), required_by(schema))
        if named
        else schema
    )


def _class_labels(schema: Schema) -> list[ClassLabelFeature]:
    return [feature for feature in features_of(schema) if isinstance(feature, ClassLabelFeature)]


def _names_in(catalog: Catalog, label: ClassLabelFeature, shards: Sequence[Shard]) -> list[Any]:
    key, names = catalog.values_key(label), set[Any]()
    for part in (part for shard in shards for part in catalog.parts(shard, [key])):
        names.update(label.distinct_in(part.values(key))[0])
        if len(names) > MAX_CLASSES:
            raise DataError(f"Feature {label.name!r} has over {MAX_CLASSES:,} values, which is the limit for classes.")
    if not names:
        raise DataError(f"No record of {describe_files(shards)} has a class in {label.name!r}. Pass its `names`.")
    try:
        return [name.decode() if isinstance(name, bytes) else name for name in sorted(names)]
    except UnicodeDecodeError as error:
        raise DataError(
            f"The class {error.object[:40]!r} of {label.name!r} is not UTF-8 text, as a name must be."
        ) from None


def without_wrong_labels(catalog: Catalog, log: FaultLog, schema: Schema, shards: Sequence[Shard]) -> Sequence[Shard]:
    for label in _class_labels(schema):
        shards = _without_unknown_classes(catalog, log, label, shards)
    for boxes in (feature for feature in features_of(schema) if isinstance(feature, BoxesFeature)):
        shards = _without_wrong_boxes(catalog, log, boxes, shards)
    return shards


def _without_wrong_boxes(
    catalog: Catalog, log: FaultLog, boxes: BoxesFeature, shards: Sequence[Shard]
) -> Sequence[Shard]:
    lengths, sides = Lengths(catalog, log), list(map(catalog.values_key, boxes.sides))
    catalog.prepare([*sides, *map(length_key, boxes.lists)])  # In one reading of the files.
    first, *others = boxes.lists
    for other in others:
        shards = lengths.without_disagreement(first, other, "each box needs one of both", shards)
    if limit := boxes.spec.max_boxes:
        shards = lengths.without_longer(first, limit, f"but `max_boxes` is {limit:,}; raise that", shards)
    return without_faults(catalog, log, sides, lambda part: boxes.faults_in(list(map(part.values, sides))), shards)


def _without_unknown_classes(
    catalog: Catalog, log: FaultLog, label: ClassLabelFeature, shards: Sequence[Shard]
) -> Sequence[Shard]:
    key, names = catalog.values_key(label), label.spec.names
    is_numbered = label.spec.has_words and not isinstance(label.known_values[0], bytes)
    known = f"a number below {len(names):,}" if is_numbered else f"one of {listing(names, 6)}"

    def faults(part: Part) -> Iterable[tuple[int, str]]:
        values = part.values(key)
        unknown = np.flatnonzero(label.numbers_of(values) < 0)
        distinct, positions = label.distinct_in(values) if len(unknown) else ([], unknown)
        rows, firsts = np.unique(np.searchsorted(np.cumsum(values.counts), unknown, "right"), return_index=True)
        for row, position in zip(rows.tolist(), positions[unknown[firsts]].tolist(), strict=True):
            value = distinct[position]
            shown = value[:80].decode(errors="replace") if isinstance(value, bytes) else value
            yield row, f"feature {label.name!r} holds the unknown class {shown!r}, not {known}; add it to `names`"

    return without_faults(catalog, log, [key], faults, shards)
