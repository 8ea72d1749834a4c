"""The `tf.io` specs that give ragged and sparse tensors. Their column is a ragged tensor for each stored key."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_dsops.ops import internals, specs
from keras_dsops.schema.features.base import Feature
from keras_dsops.schema.requirements import Requirement

_RAGGED = tf.io.RaggedFeature


class _Composite(Feature):
    def normalised(self) -> Any:
        return specs.normalise(self.name, self.spec)

    @property
    def stored_keys(self) -> list[str]:
        return list(specs.stored_parts(self.name, self.spec))

    def requirements(self) -> list[Requirement]:
        return [
            Requirement(key, part.dtype, self.is_list) for key, part in specs.stored_parts(self.name, self.spec).items()
        ]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return {key: parsed[key] for key in self.stored_keys}

    def list_spec(self) -> Any:
        is_nested = self.is_list or len(getattr(self.spec, "partitions", ())) > 0
        is_plain = self.stored_keys == [self.name] and not is_nested
        return tf.io.FixedLenSequenceFeature([], self.dtype, allow_missing=True) if is_plain else None

    def _composed(self, parts: Mapping[str, Any]) -> Any:
        return internals.compose_features({self.name: self.spec}, parts)[self.name]


class Ragged(_Composite):
    spec_types = (_RAGGED,)
    part_types = (
        _RAGGED.RowLengths, _RAGGED.RowSplits, _RAGGED.RowStarts, _RAGGED.RowLimits, _RAGGED.ValueRowIds,
        _RAGGED.UniformRowLength,
    )  # fmt: skip

    def finish(self, column: Any) -> Any:
        return self._composed(
            {key: part.with_row_splits_dtype(self.spec.row_splits_dtype) for key, part in column.items()}
        )

    def describe(self) -> tuple[str, str]:
        return str([None] * (1 + self.is_list + len(self.spec.partitions))), "ragged"


class Sparse(_Composite):
    spec_types = (tf.io.VarLenFeature, tf.io.SparseFeature)

    def finish(self, column: Any) -> Any:
        return self._composed({key: part.to_sparse() for key, part in column.items()})

    def describe(self) -> tuple[str, str]:
        return str(getattr(self.spec, "size", [None] * (1 + self.is_list))), "sparse"
