"""What every kind of feature can do."""

import abc
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_dsops.records.columns import Values
from keras_dsops.records.feature_counts import FeatureCounts
from keras_dsops.schema.requirements import Requirement


class Samples(Protocol):
    """What is known of the data, for filling in what a spec leaves open. `SchemaInference` is one."""

    @property
    def feature_counts(self) -> FeatureCounts: ...
    @property
    def stored(self) -> Mapping[str, Any]: ...
    @property
    def has_one_record_a_batch(self) -> bool: ...
    @property
    def where(self) -> str: ...
    def stored_bytes(self, name: str) -> Iterator[tuple[bytes, str]]: ...
    def first_bytes(self, name: str) -> tuple[bytes, str]: ...
    def infer(self, name: str, is_target: bool) -> Any: ...
    def complete_list(self, name: str, spec: Any) -> Any: ...


class ListLength(NamedTuple):
    """How many steps a record's list has, without decoding it: the `measure` of the stored `key`, over `unit`.

    With no `key`, only decoding tells. `step_shape` is the shape of one step.
    """

    step_shape: tuple[int | None, ...]
    key: str | None
    unit: int = 1
    measure: str = "count"


@dataclasses.dataclass(frozen=True)
class Feature(abc.ABC):
    """A spec, such as `Image(224)`, with the code that reads it. A record's values go through three forms:

    1. Parsed: as the parse op gives them, under each of the feature's stored keys.
    2. A column, with its rows still apart: dense, or ragged where lengths vary. Columns can be cached and gathered.
    3. Finished: after whatever depends on the other rows of the batch, such as padding.

    Attributes:
        name: Its name in the schema.
        spec: What the user wrote, or inference chose.
        is_list: Whether it is a feature list of a SequenceExample.
    """

    name: str
    spec: Any
    is_list: bool = False

    # The classes of spec that it reads, and any others that they contain. JSON holds a class's name and its fields.
    spec_types: ClassVar[tuple[type, ...]]
    part_types: ClassVar[tuple[type, ...]] = ()

    @abc.abstractmethod
    def requirements(self) -> list[Requirement]:
        """What each of its stored keys must hold. That also decides how they are parsed."""

    @abc.abstractmethod
    def column(self, parsed: Mapping[str, Any]) -> Any:
        """From what the parse op gave, by stored key."""

    @abc.abstractmethod
    def describe(self) -> tuple[str, str]:
        """The shape in one record, and a remark, for people."""

    def finish(self, column: Any) -> Any:
        return column.to_tensor() if isinstance(column, tf.RaggedTensor) else column

    def as_array(self, values: Values) -> np.ndarray:
        """An entry for each record, for `where`, `sample` and `column`. By default, a list of the stored values."""
        return values.lists()

    @property
    def padding(self) -> Any:
        """What `finish` pads with; `None` for 0 or an empty string."""
        return None

    @property
    def list_length(self) -> ListLength | None:
        """`None` unless it is a list: a dense tensor whose first axis in a record is its steps."""
        return None

    def list_spec(self) -> Any:
        """The spec that reads the same values as a list of any length; `None` if there is none."""
        return self.spec if self.list_length else None

    def lengths_in(self, measures: Values) -> np.ndarray:
        """From what `list_length` measures to each record's number of steps."""
        return measures.counts.astype(np.int64) // (self.list_length.unit if self.list_length else 1)

    @property
    def step_bytes(self) -> int:
        """Of a list, once it is decoded. A size that varies counts as 1."""
        sizes = self.list_length.step_shape if self.list_length else ()
        return math.prod(size or 1 for size in sizes) * self.dtype.size

    @property
    def sources(self) -> list[str]:
        """The other features that it needs. A schema that has it has those too."""
        return []

    def linked(self, features: Mapping[str, "Feature"]) -> "Feature":
        """Itself, knowing its `sources`."""
        return self

    @property
    def decoder(self) -> "Encoded | None":
        """If it is stored as strings that have to be decoded, the feature that decodes one."""
        return None

    def encoded(self, parsed: Mapping[str, Any]) -> Any:
        """Those strings: one for each record, or a ragged tensor of them."""
        return parsed[self.name]

    def from_decoded(self, decoded: Any) -> Any:
        """The column, from what the strings of `encoded` decode to."""
        return decoded

    def normalised(self) -> Any:
        """The spec, checked and in one comparable form."""
        return self.spec

    def completed(self, samples: Samples) -> Any:
        """The spec, with what it left open told from the data."""
        return self.spec

    @property
    def stored_keys(self) -> list[str]:
        return [self.name]

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.spec.dtype)

    @property
    def can_be_saved(self) -> bool:
        return True

    @property
    def needs_whole_record(self) -> bool:
        return False

    @property
    def has_default(self) -> bool:
        return False

    @property
    def must_be_stored(self) -> bool:
        """Whether it is a mistake to ask for it from data that never has it."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether each row of a batch is the same whatever the other rows are."""
        return False

    @property
    def is_random(self) -> bool:
        return False

    @property
    def decodes_one_by_one(self) -> bool:
        return False

    @property
    def decoded_bytes(self) -> int:
        """What decoding adds to a record's size in memory."""
        return 0


class Encoded(Feature):
    """A feature that can be stored as one string of bytes, of which a record may also hold several."""

    @abc.abstractmethod
    def decode(self, encoded: tf.Tensor) -> Any:
        """From a vector of strings to a column."""

    @abc.abstractmethod
    def fault_in(self, value: bytes) -> str | None:
        """Why it cannot be decoded, as the cause of a `Damage`."""

    @property
    def decoder(self) -> "Encoded | None":
        return self

    @abc.abstractmethod
    def completed_item(self, samples: Samples) -> Any:
        """Like `completed`, for one of the strings."""

    @property
    @abc.abstractmethod
    def item_shape(self) -> tuple[int | None, ...]:
        """What one of the strings decodes to."""

    @property
    def stored_default(self) -> Any:
        """The default as a record would store it."""
        return None

    @property
    def must_be_stored(self) -> bool:
        return not self.has_default

    def completed(self, samples: Samples) -> Any:
        item, (_, usage) = self.completed_item(samples), samples.feature_counts.main_usage(self.name)
        if samples.feature_counts.is_list(self.name):
            return Repeated(item, None)
        return Repeated(item, usage.most if usage.fewest == usage.most else None) if usage.most > 1 else item


@dataclasses.dataclass(frozen=True)
class Repeated:
    """Several images or encoded tensors in one record: always `length`, or any number if that is `None`."""

    feature: Any
    length: int | None


def item_of(feature: Any) -> Any:
    """What is repeated, or else the feature itself."""
    return feature.feature if isinstance(feature, Repeated) else feature
