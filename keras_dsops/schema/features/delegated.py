"""Values that another library decodes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_dsops.schema.features.base import Feature, ListLength
from keras_dsops.schema.requirements import Requirement

WHOLE_RECORD = "\0record"  # The parsed key under which the record itself is kept.


@dataclasses.dataclass(frozen=True)
class Delegated:
    """A value that another library's function decodes from the whole record. `origin` says what it is.

    If its first size is a number of steps, `counted_by` is a stored key and how many values that has for each step.
    """

    spec: Any
    origin: str
    decode: Callable[[tf.Tensor], Any] = dataclasses.field(compare=False, repr=False)
    counted_by: tuple[str, int] | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def dtype(self) -> tf.DType:
        return self.spec.dtype


class DelegatedFeature(Feature):
    spec_types = (Delegated,)

    def requirements(self) -> list[Requirement]:
        return []

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return _delegate(self.spec, parsed[WHOLE_RECORD])

    def describe(self) -> tuple[str, str]:
        return str(list(self.spec.spec.shape)), "decoded by TFDS"

    @property
    def list_length(self) -> ListLength | None:
        shape = tuple(self.spec.spec.shape)
        return ListLength(shape[1:], *(self.spec.counted_by or (None,))) if shape else None

    @property
    def can_be_saved(self) -> bool:
        return False

    @property
    def needs_whole_record(self) -> bool:
        return True

    @property
    def decodes_one_by_one(self) -> bool:
        return True


def _delegate(feature: Delegated, records: tf.Tensor) -> Any:
    """Every dimension up to the last that varies is made ragged, so that records can be stacked."""
    spec = feature.spec
    varying = [axis for axis, size in enumerate(spec.shape) if size is None]
    if not varying:
        return tf.map_fn(feature.decode, records, fn_output_signature=spec)

    def decode(record: tf.Tensor) -> Any:
        value = feature.decode(record)
        if isinstance(value, tf.RaggedTensor):
            value = value.to_tensor(shape=spec.shape)
        return tf.RaggedTensor.from_tensor(value, ragged_rank=varying[-1]) if varying[-1] else value

    return tf.map_fn(decode, records, fn_output_signature=tf.RaggedTensorSpec(spec.shape, spec.dtype, varying[-1]))
