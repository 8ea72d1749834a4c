"""Several images or encoded tensors in one record."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_dsops.schema.features.base import Encoded, Feature, ListLength, Repeated, Samples
from keras_dsops.schema.features.shaping import in_steps, shaped
from keras_dsops.schema.requirements import Requirement, filled_key


@dataclasses.dataclass(frozen=True)
class RepeatedFeature(Feature):
    """`item` reads one of them."""

    item: Encoded = dataclasses.field(kw_only=True)

    spec_types = (Repeated,)

    def requirements(self) -> list[Requirement]:
        [requirement], length = self.item.requirements(), self.spec.length
        if self.is_list:
            return [requirement]
        requirement = dataclasses.replace(requirement, size=length, optional=length is None, default=None)
        return [requirement if length is None else requirement.with_default(self.item.stored_default)]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        encoded = self.encoded(parsed)
        return self.from_decoded(encoded.with_values(self.item.decode(encoded.values)))

    def encoded(self, parsed: Mapping[str, Any]) -> tf.RaggedTensor:
        length = self.spec.length
        stored = parsed[filled_key(self.name) if length and self.has_default else self.name]
        if length is None:
            return in_steps(self.name, stored, [], self.item.stored_default)
        flat = tf.reshape(stored, [-1])
        return tf.RaggedTensor.from_row_splits(flat, tf.range(0, tf.size(flat, tf.int64) + 1, length), validate=False)

    def from_decoded(self, decoded: Any) -> Any:
        length, items = self.spec.length, decoded.values
        if length is None or not (isinstance(items, tf.Tensor) and items.shape[1:].is_fully_defined()):
            return decoded
        return shaped(items, [length, *items.shape[1:]])

    @property
    def decoder(self) -> Encoded | None:
        return self.item.decoder

    @property
    def sources(self) -> list[str]:
        return self.item.sources

    def linked(self, features: Mapping[str, Feature]) -> Feature:
        item: Any = self.item.linked(features)
        return dataclasses.replace(self, item=item)

    def finish(self, column: Any) -> Any:
        return self.item.finish(column)

    @property
    def padding(self) -> Any:
        return self.item.padding

    @property
    def list_length(self) -> ListLength:
        return ListLength(self.item.item_shape, self.name)

    def list_spec(self) -> Any:
        return Repeated(self.spec.feature, None)

    def describe(self) -> tuple[str, str]:
        shape, remark = self.item.describe()
        return f"{self.spec.length or 'any number'} of {shape}", remark

    def completed(self, samples: Samples) -> Any:
        return Repeated(self.item.completed_item(samples), self.spec.length)

    @property
    def dtype(self) -> tf.DType:
        return self.item.dtype

    @property
    def has_default(self) -> bool:
        return self.item.has_default

    @property
    def is_dense(self) -> bool:
        return self.spec.length is not None and self.item.is_dense

    @property
    def is_random(self) -> bool:
        return self.item.is_random

    @property
    def decodes_one_by_one(self) -> bool:
        return self.item.decodes_one_by_one

    @property
    def decoded_bytes(self) -> int:
        return (self.spec.length or 1) * self.item.decoded_bytes
