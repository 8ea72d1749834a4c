"""`tf.io.FixedLenFeature` and `tf.io.FixedLenSequenceFeature`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops import specs
from keras_dsops.records.columns import Values
from keras_dsops.schema.features.base import Feature, ListLength
from keras_dsops.schema.features.shaping import in_steps, shaped
from keras_dsops.schema.requirements import Requirement, dense_requirement, filled_key


class Fixed(Feature):
    spec_types = (tf.io.FixedLenFeature,)

    def normalised(self) -> Any:
        return specs.normalise(self.name, self.spec)

    def requirements(self) -> list[Requirement]:
        requirement = dense_requirement(self.name, self.dtype, math.prod(self.spec.shape), False, self.is_list)
        return [requirement.with_default(self.spec.default_value)]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return shaped(parsed[filled_key(self.name) if self.has_default else self.name], self.spec.shape)

    def as_array(self, values: Values) -> np.ndarray:
        return values.rows(self.spec.shape, self.requirements()[0].default)

    @property
    def list_length(self) -> ListLength | None:
        step_shape = tuple(self.spec.shape[1:])
        return ListLength(step_shape, self.name, math.prod(step_shape)) if self.spec.shape else None

    def list_spec(self) -> Any:
        return tf.io.FixedLenSequenceFeature(self.spec.shape[1:], self.dtype, allow_missing=True)

    def describe(self) -> tuple[str, str]:
        return str(self.spec.shape), f"default {self.spec.default_value!r}" if self.has_default else ""

    @property
    def has_default(self) -> bool:
        return self.spec.default_value is not None

    @property
    def must_be_stored(self) -> bool:
        return not self.has_default

    @property
    def is_dense(self) -> bool:
        return True


class PaddedSteps(Feature):
    spec_types = (tf.io.FixedLenSequenceFeature,)

    def normalised(self) -> Any:
        return specs.normalise(self.name, self.spec)

    def requirements(self) -> list[Requirement]:
        return [dense_requirement(self.name, self.dtype, math.prod(self.spec.shape), True, self.is_list)]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return in_steps(self.name, parsed[self.name], self.spec.shape, specs.padding_value(self.spec))

    def finish(self, column: Any) -> Any:
        return column.to_tensor(specs.padding_value(self.spec))

    def as_array(self, values: Values) -> np.ndarray:
        return values.lists(self.spec.shape)

    @property
    def padding(self) -> Any:
        return self.spec.default_value

    @property
    def list_length(self) -> ListLength:
        return ListLength(tuple(self.spec.shape), self.name, 1 if self.is_list else math.prod(self.spec.shape))

    def describe(self) -> tuple[str, str]:
        return str([None, *self.spec.shape]), "padded"
