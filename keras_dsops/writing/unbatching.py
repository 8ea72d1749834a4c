"""A dataset's records one by one, without what batching adds to them. Importing this loads TensorFlow."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_dsops.loader.arguments import Selectors, names_in
from keras_dsops.loader.description import MixDescription
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.feature import Origin, origin_of
from keras_dsops.schema.lists import Derived, Padded
from keras_dsops.schema.pictures import Boxes
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema
from keras_dsops.schema.tensor import Tensor
from keras_dsops.tfdata.record_dataset import RecordDataset, one_at_a_time

_ADVICE = (
    'Build it with `batch_size=1` and `remainder="keep"`, so that nothing is padded, and write `data.unbatch()`, '
    "mapped to a dict of dense tensors, as in `data.unbatch().map(lambda x, y: {'x': x, 'y': y})`."
)


def contents_of(data: tf.data.Dataset) -> tuple[Iterable[Any], int | None, dict[str, Any]]:
    """Its records, their number if that is known, and the class names of its labels, which the copy keeps."""
    if not isinstance(data, RecordDataset):
        length = int(data.cardinality())
        if length == tf.data.INFINITE_CARDINALITY:
            raise ValueError("`data` repeats for ever. Remove `.repeat()`, or add `.take(n)`.")
        return data, length if length >= 0 else None, {}
    description = data._description
    if isinstance(description, MixDescription):
        raise ValueError(f"`data` is a mix, whose datasets may store a feature in different ways. {_ADVICE}")
    if description.first.arguments.changes_batches or any(isinstance(spec, Boxes) for spec in data.schema.values()):
        raise ValueError(f"`data` has a `transform`, `augment` or `Boxes`, so it cannot be taken apart. {_ADVICE}")
    names = _names(description.first.selectors, data.schema)
    specs = {key: _without(Padded, data.schema[name]) for key, name in names.items()}
    class_names = {key: spec.names for key, spec in specs.items() if isinstance(spec, ClassLabel)}
    return _records_of(data, names), data.num_records, class_names


def _records_of(data: RecordDataset, names: dict[str, str]) -> Iterator[dict[str, Any]]:
    """One pass, in batches of one record, which need no padded lists and no padding rows."""
    schema = _unpadded(data.schema)
    limits = {name: spec.length for name, spec in data.schema.items() if isinstance(spec, Padded) and spec.truncate}
    # A 0 that stands for a gap would be read from the copy as a real value. Read as a list, a gap is an empty one.
    filled = data._description.first.filled
    gaps = {name: spec for name, each in schema.items() if (spec := _as_list_of_one_or_none(each, name in filled))}
    singles = one_at_a_time(data, Selectors(names), Schema({**schema, **gaps}, feature_lists=schema.feature_lists))
    for key, spec in singles.element_spec.items():
        if None in spec.shape.as_list()[2:] or isinstance(schema[names[key]], tf.io.SparseFeature):
            raise ValueError(f"Feature {key!r} of `data` is sparse, or varies in more than its first size. {_ADVICE}")

    def value_of(key: str, batch: Any) -> Any:
        value = (tf.sparse.to_dense(batch) if isinstance(batch, tf.SparseTensor) else batch).numpy()[0]
        if names[key] in gaps:
            return value[0] if len(value) else None
        return value[: limits[names[key]]] if names[key] in limits else value

    return ({key: value_of(key, batch) for key, batch in single.items()} for single in singles)


def _without(wrappers: Any, spec: Any) -> Any:
    return _without(wrappers, spec.stored_as) if isinstance(spec, wrappers) else spec


def _unpadded(schema: Schema) -> Schema:
    specs = {name: _without(Padded | ClassLabel, spec) for name, spec in schema.items()}
    stored = {name: spec for name, spec in specs.items() if not isinstance(spec, Derived)}
    return Schema(stored, feature_lists=schema.feature_lists)


def _names(selectors: Selectors, schema: Schema) -> dict[str, str]:
    """From the name to write to the feature: a dict's key where it stands for one feature, else the feature's name."""
    names, sources = dict[str, str](), list[str]()
    for selector in (selectors.inputs, selectors.label, selectors.sample_weight):
        for key, part in selector.items() if isinstance(selector, Mapping) else [(None, selector)]:
            for feature in names_in(part, "inputs"):
                if isinstance(schema[feature], Derived):  # The copy can derive it again from its list.
                    sources.append(schema[feature].source)
                    continue
                name = key if key is not None and isinstance(part, str) else feature
                if names.setdefault(name, feature) != feature:
                    raise ValueError(f"Two features of `data` would both be named {name!r}. Rename that key.")
    return {source: source for source in sources if source not in names.values()} | names


def _as_list_of_one_or_none(feature: Any, is_filled: bool) -> Any:
    """`None` unless the feature has a fixed shape, and a default from `missing` or from inference."""
    if not (is_filled or (origin_of(feature) is Origin.INFERRED and feature_of("", feature).has_default)):
        return None
    if not isinstance(feature, Tensor):
        return tf.io.FixedLenSequenceFeature(feature.shape, feature.dtype, allow_missing=True)
    return None if feature.varies else dataclasses.replace(feature, shape=(None, *feature.shape), default_value=0)
