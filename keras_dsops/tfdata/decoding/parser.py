"""From serialized records to features: the same code behind the pipeline, the layer and serving."""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from keras_dsops import ops
from keras_dsops.ops import internals, stages
from keras_dsops.schema.features.base import Feature
from keras_dsops.schema.features.delegated import WHOLE_RECORD
from keras_dsops.schema.features.derived import DerivedFeature, PaddedRows
from keras_dsops.schema.features.shaping import as_ragged, padded_to
from keras_dsops.schema.schema import Schema, features_of, record_requirements
from keras_dsops.tfdata.decoding.image_groups import Columns, ImageGroup
from keras_dsops.tfdata.decoding.stored import StoredSpecs


class Parser:
    """Takes a schema's features through the three forms that `Feature` describes.

    Args:
        augment: Lets features be random.
        never_empty: As in `FeatureCounts`. It only makes parsing faster.
        is_cached: Whether columns are kept, so that they should hold as much as is the same in each epoch.
    """

    def __init__(
        self, schema: Schema, augment: bool = False, never_empty: frozenset[str] = frozenset(), is_cached: bool = False
    ) -> None:
        self.schema, self.features, self.never_empty, self.is_cached = (
            schema,
            features_of(schema),
            never_empty,
            is_cached,
        )
        self._stored_features = [feature for feature in self.features if not isinstance(feature, DerivedFeature)]
        self.image_groups = ImageGroup.all_of(self.features, augment, is_cached)
        self.augments = [image_group.leader.name for image_group in self.image_groups if image_group.is_random]
        self.requirements = record_requirements(schema)
        self.is_dense = all(feature.is_dense for feature in self.features)
        self.decodes_one_by_one = any(feature.decodes_one_by_one for feature in self.features)
        self.needs_whole_record = any(feature.needs_whole_record for feature in self.features)
        self.stored = StoredSpecs(
            [requirement for feature in self.features for requirement in feature.requirements()], never_empty
        )

    def parse(self, records: tf.Tensor, but: Collection[str] = ()) -> dict[str, Any]:
        """TensorFlow's two parsers judge odd records differently, so each key always goes through the same one."""
        parsed = {WHOLE_RECORD: records} if self.needs_whole_record else {}
        if context := {key: spec for key, spec in self.stored.context.items() if key not in but}:
            parsed |= tf.io.parse_example(records, context)
        return parsed | (tf.io.parse_sequence_example(records, {}, self.stored.lists)[1] if self.stored.lists else {})

    def parse_dataset(self, chunks: tf.data.Dataset, calls: int, deterministic: bool) -> tf.data.Dataset:
        if self.stored.lists or self.needs_whole_record:
            return stages.apply(chunks, self.parse, calls, deterministic)
        # Every record has been surveyed, so the op's own check would be wasted.
        return ops.parse_example(
            chunks, self.stored.context, num_parallel_calls=calls, deterministic=deterministic, check_records=False
        )

    def columns(self, parsed: dict[str, Any]) -> Columns:
        parsed, in_groups = (
            self.stored.with_defaults(parsed),
            {name for image_group in self.image_groups for name in image_group.names},
        )
        columns = {each.name: each.column(parsed) for each in self._stored_features if each.name not in in_groups}
        return functools.reduce(
            operator.or_, (image_group.columns(parsed) for image_group in self.image_groups), columns
        )

    def drawn(self, columns: Columns, epoch_seed: tf.Tensor | None = None) -> Columns:
        """A column for each feature, with the pictures cropped and flipped as this epoch has them."""
        columns = functools.reduce(
            operator.or_, (image_group.drawn(columns, epoch_seed) for image_group in self.image_groups), columns
        )
        return {feature.name: columns[feature.name] for feature in self._stored_features}

    @property
    def encoded_features(self) -> list[Feature]:
        """Those that a record can hold in a form that does not decode."""
        return [feature for feature in self.features if feature.decoder]

    def finish(self, columns: Columns, widths: Mapping[str, tf.Tensor] | None = None) -> dict[str, Any]:
        """`widths` has those of lists that are not to choose their own."""
        finished, rows = {}, {}
        for feature in self._stored_features:
            name, column = feature.name, columns[feature.name]
            if widths and name in widths:
                finished[name] = padded_to(as_ragged(column), widths[name], feature.padding)
            else:
                finished[name] = feature.finish(column)
            rows[name] = PaddedRows(finished[name], column, feature.padding)
        return {
            each.name: each.of_rows(rows[each.spec.source]) if isinstance(each, DerivedFeature) else finished[each.name]
            for each in self.features
        }

    @functools.cached_property
    def function(self) -> Any:
        """All three steps as a `tf.function`, from a vector of records to features."""

        def features(records: tf.Tensor) -> dict[str, Any]:
            with internals.tracing(own_code=True):
                return self.finish(self.drawn(self.columns(self.parse(records))))

        return tf.function(features, [tf.TensorSpec([None], tf.string)], autograph=False)

    @property
    def column_specs(self) -> dict[str, tuple[tf.DType, str]]:
        """The dtype and shape of each feature."""
        return {feature.name: (feature.dtype, feature.describe()[0]) for feature in self.features}

    @property
    def decoded_bytes(self) -> int:
        """The bytes that a record's images and fixed-length numbers take, once they are parsed and decoded."""
        numbers = sum(
            (requirement.size or 1) * requirement.dtype.size
            for requirement in self.requirements
            if requirement.dtype and requirement.dtype != tf.string
        )
        return numbers + sum(feature.decoded_bytes for feature in self.features)
