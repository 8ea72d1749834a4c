"""`ClassLabel`."""

import collections
import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import check_choice, check_int, listing
from keras_dsops.ops.common import require
from keras_dsops.records.columns import Values
from keras_dsops.schema.features.base import Feature, ListLength, Samples
from keras_dsops.schema.features.shaping import padded_to
from keras_dsops.schema.requirements import Requirement

MAX_CLASSES = 2**22


@dataclasses.dataclass(frozen=True)
class ClassLabel:
    """A string or an integer, as the number of its class. A list of them is padded with -1, or is multi-hot.

    >>> train = parsed_tfrecords("train/", {"image": Image(224), "kind": ClassLabel()}, label="kind")
    >>> test = parsed_tfrecords("test/", train.schema, label="kind", shuffle=False)

    Args:
        names: The classes, in order. Where these are strings and records hold integers, those are class numbers
            already. `None`: the names in a stored schema or TFDS, or else the sorted values in the data.
        one_hot: Give float32 of `[classes]` in place of int32.
        of: How it is stored, such as `tf.io.VarLenFeature(tf.string)` for a list. `None`: told from the data.
    """

    names: Any = None
    _: dataclasses.KW_ONLY
    one_hot: bool = False
    of: Any = None

    def __post_init__(self) -> None:
        check_choice("one_hot", self.one_hot, (True, False))
        if self.names is not None:
            object.__setattr__(self, "names", _checked_names(self.names))

    @property
    def stored_as(self) -> Any:
        """`of`, or while there is no data to tell it from, one value like the names."""
        return self.of or tf.io.FixedLenFeature([], tf.int64 if self.names and not self.has_words else tf.string)

    @property
    def has_words(self) -> bool:
        return bool(self.names) and isinstance(self.names[0], str)


def _checked_names(given: Any) -> tuple[Any, ...]:
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | set | frozenset)
    names = [name.decode() if isinstance(name, bytes) else name for name in given] if is_ordered else []
    if not (names and any(all(isinstance(name, kind) for name in names) for kind in (str, numbers.Integral))):
        raise TypeError(f"`names` must be a list of strings, or of integers such as `range(10)`. Received: {given!r}")
    check_int("len(names)", len(names), 1, MAX_CLASSES)
    return tuple(str(name) if isinstance(name, str) else int(name) for name in names)


@dataclasses.dataclass(frozen=True)
class ClassLabelFeature(Feature):
    """`stored` reads the strings or integers. Its column is class numbers."""

    stored: Feature = dataclasses.field(kw_only=True)

    spec_types = (ClassLabel,)

    @property
    def known_values(self) -> list[Any]:
        """What records store for each class."""
        names = self.spec.names
        if names is None:
            raise ValueError(
                f"The `ClassLabel` of {self.name!r} needs `names`, which only an index of the data could tell. Pass "
                "them, or `train.schema`."
            )
        if self.stored.dtype != tf.string and self.spec.has_words:
            return list(range(len(names)))
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise ValueError(f"The `ClassLabel` of {self.name!r} names {listing(twice)} more than once.")
        return [str(name).encode() for name in names] if self.stored.dtype == tf.string else list(names)

    def requirements(self) -> list[Requirement]:
        stored = self.stored
        is_plain = stored.describe()[0] == "[]" or (stored.list_length and not stored.list_length.step_shape)
        if not (is_plain and (stored.dtype == tf.string or stored.dtype.is_integer or stored.dtype.is_bool)):
            raise ValueError(
                f"A `ClassLabel` takes strings or integers, but feature {self.name!r} is {stored.dtype.name} of shape "
                f"{stored.describe()[0]}. Leave it to be inferred, and convert it in `label_transform`."
            )
        return stored.requirements()

    def column(self, parsed: Mapping[str, Any]) -> Any:
        return tf.ragged.map_flat_values(self._numbers, self.stored.column(parsed))

    def _numbers(self, values: tf.Tensor) -> tf.Tensor:
        """By a search among constants, since a table could be sent neither to a service nor into every export."""
        is_text, flat = values.dtype == tf.string, tf.reshape(values, [-1])
        flat = flat if is_text else tf.cast(flat, tf.int64)
        with tf.init_scope():
            keys = _sortable(tf.constant(self.known_values, flat.dtype)).numpy()
        order = np.argsort(keys).astype(np.int32)
        found = tf.gather(order, tf.minimum(tf.searchsorted(keys[order], _sortable(flat)), len(order) - 1))
        is_known = tf.gather(keys, found) == _sortable(flat)
        unknown = tf.strings.reduce_join((flat if is_text else tf.as_string(flat))[~is_known][:1])
        with require(is_known, f"Feature {self.name!r} holds the unknown class ", unknown, ". Add it to `names`."):
            return tf.ensure_shape(tf.reshape(found, tf.shape(values)), values.shape)

    def finish(self, column: Any) -> Any:
        if isinstance(column, tf.RaggedTensor) and not self.spec.one_hot:
            return padded_to(column, tf.reduce_max(tf.concat([column.row_lengths(), [1]], 0)), -1)
        if not self.spec.one_hot:
            return column
        count = len(self.known_values)
        if column.shape.rank == 1:
            return tf.one_hot(column, count)
        marks = tf.math.bincount(
            column, minlength=count, maxlength=count, dtype=tf.float32, axis=-1, binary_output=True
        )
        return tf.ensure_shape(marks, [None, count])

    def numbers_of(self, values: Values) -> np.ndarray:
        """The class of each stored value, or -1 for one that is unknown."""
        numbers = {value: number for number, value in enumerate(self.known_values)}
        distinct, positions = self.distinct_in(values)
        return np.array([numbers.get(value, -1) for value in distinct], np.int32).take(positions)

    def distinct_in(self, values: Values) -> tuple[list[Any], np.ndarray]:
        """The values that occur, and for each stored one, its position among those."""
        if self.stored.decoder:  # Integers that are stored as bytes.
            items = np.concatenate([np.ravel(each) for each in self.stored.as_array(values)])
            values = Values(values.counts, items)
        distinct, positions = np.unique(values.items, return_inverse=True)
        strings = values.strings.as_bytes() if values.strings else None
        return [int(each) if strings is None else strings[each] for each in distinct.tolist()], positions

    def describe(self) -> tuple[str, str]:
        count = len(self.spec.names) if self.spec.names else None
        shape = str([count]) if self.spec.one_hot else self.stored.describe()[0]
        return shape, f"{count} classes: {listing(self.spec.names, 3)}" if count else "classes"

    def normalised(self) -> Any:
        of = self.spec.of and self.stored.normalised()
        is_composite = isinstance(of, tf.io.VarLenFeature | tf.io.RaggedFeature)
        return dataclasses.replace(self.spec, of=(is_composite and self.stored.list_spec()) or of)

    def completed(self, samples: Samples) -> Any:
        written = samples.stored.get(self.name)
        names = self.spec.names or (written.names if isinstance(written, ClassLabel) else None)
        found = self.stored.completed(samples) if self.spec.of else samples.infer(self.name, True)
        return dataclasses.replace(
            self.spec, names=names, of=found.stored_as if isinstance(found, ClassLabel) else found
        )

    def list_spec(self) -> Any:
        return None if self.spec.one_hot else dataclasses.replace(self.spec, of=self.stored.list_spec())

    def as_array(self, values: Values) -> np.ndarray:
        return self.stored.as_array(values)

    @property
    def list_length(self) -> ListLength | None:
        return None if self.spec.one_hot else self.stored.list_length

    @property
    def padding(self) -> Any:
        return -1 if self.list_length else None

    @property
    def dtype(self) -> tf.DType:
        return tf.float32 if self.spec.one_hot else tf.int32

    @property
    def must_be_stored(self) -> bool:
        return self.spec.of is None or self.stored.must_be_stored

    @property
    def is_dense(self) -> bool:
        return self.spec.one_hot or self.stored.is_dense

    @property
    def decoded_bytes(self) -> int:
        return 4 * len(self.spec.names or ()) * self.spec.one_hot


def _sortable(values: tf.Tensor) -> tf.Tensor:
    """FarmHash, which TensorFlow promises never to change."""
    return tf.strings.to_hash_bucket_fast(values, 2**62) if values.dtype == tf.string else values
