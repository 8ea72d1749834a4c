"""From serialized records to features: the same code behind the pipeline, the layer and serving."""

import functools
from typing import Any

import tensorflow as tf

from keras_dsops import internals, ops
from keras_dsops.features.base import Feature
from keras_dsops.features.delegated import WHOLE_RECORD
from keras_dsops.features.needs import Need
from keras_dsops.ops import stages
from keras_dsops.schema.schema import Schema, features_of, record_needs

Columns = dict[str, Any]


class Parser:
    """Takes a schema's features through the three forms that `Feature` describes. `augment` lets them be random."""

    def __init__(self, schema: Schema, augment: bool = False) -> None:
        self.schema, self._features = schema, features_of(schema)
        # These stay encoded in their columns, since each epoch decodes another part of them.
        self.augments = [feature.name for feature in self._features if augment and feature.is_random]
        self.needs = record_needs(schema)
        self.is_dense = all(feature.is_dense for feature in self._features)
        self.decodes_one_by_one = any(feature.decodes_one_by_one for feature in self._features)
        self._needs_whole_record = any(feature.needs_whole_record for feature in self._features)
        self._context: dict[str, Any] = {}
        self._lists: dict[str, Any] = {}
        for need in (need for feature in self._features for need in feature.needs()):
            spec = _stored_spec(need)
            if (self._lists if need.is_list else self._context).setdefault(need.key, spec) != spec:
                raise ValueError(f"`features` reads the key {need.key!r} in two ways. Keep one of them.")

    def parse(self, records: tf.Tensor) -> dict[str, Any]:
        parsed = {WHOLE_RECORD: records} if self._needs_whole_record else {}
        if not self._lists:
            return parsed | (tf.io.parse_example(records, self._context) if self._context else {})
        context, lists, _ = tf.io.parse_sequence_example(records, self._context, self._lists)
        return parsed | context | lists

    def parse_dataset(self, chunks: tf.data.Dataset, calls: int, deterministic: bool) -> tf.data.Dataset:
        if self._lists or self._needs_whole_record:
            return stages.apply(chunks, self.parse, calls, deterministic)
        # Every record has been surveyed, so the op's own check would be wasted.
        return ops.parse_example(
            chunks, self._context, num_parallel_calls=calls, deterministic=deterministic, check_records=False
        )

    def columns(self, parsed: dict[str, Any]) -> Columns:
        return {
            feature.name: parsed[feature.name] if feature.name in self.augments else feature.column(parsed)
            for feature in self._features
        }

    def finish(self, columns: Columns, epoch_seed: tf.Tensor | None = None) -> dict[str, Any]:
        def finished(feature: Feature) -> Any:
            is_encoded = feature.name in self.augments
            return feature.finish(feature.column(columns, epoch_seed) if is_encoded else columns[feature.name])

        return {feature.name: finished(feature) for feature in self._features}

    @functools.cached_property
    def function(self) -> Any:
        """All three steps as a `tf.function`, from a vector of records to features."""

        def features(records: tf.Tensor) -> dict[str, Any]:
            with internals.tracing(own_code=True):
                return self.finish(self.columns(self.parse(records)))

        return tf.function(features, [tf.TensorSpec([None], tf.string)], autograph=False)

    @property
    def decoded_bytes(self) -> int:
        """The bytes that a record's images and fixed-length numbers take, once they are parsed and decoded."""
        numbers = sum((need.size or 1) * need.dtype.size for need in self.needs if need.dtype != tf.string)
        return numbers + sum(feature.decoded_bytes for feature in self._features)


def _stored_spec(need: Need) -> Any:
    """Whatever may be missing is parsed as ragged, since a default does not cover an empty list."""
    if need.optional:
        return tf.io.RaggedFeature(need.dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature([] if need.size == 1 else [need.size], need.dtype)
