"""Datasets that remember the `RecordDataset` they were made from, so that its guarantees reach Keras through them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from keras_dsops.internals.fit import is_keras_sharding, keras_call
from keras_dsops.loader.sides import Follower
from keras_dsops.ops import internals
from keras_dsops.ops.multi_device import HOST
from keras_dsops.ops.stages import variant_of
from keras_dsops.tfdata import keras_checks, workers
from keras_dsops.tfdata.iterator import ArrayIterator, PlainIterator


@dataclasses.dataclass(frozen=True)
class MethodCall:
    """A call such as `.prefetch(2)`, which can be made again on another dataset."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def after_calls(dataset: Any, calls: Sequence[MethodCall]) -> Any:
    for call in calls:
        dataset = getattr(dataset, call.name)(*call.arguments, **call.keywords)
    return dataset


def _remembered(name: str) -> Callable[..., "DerivedDataset"]:
    def method(self: "DerivedDataset", *arguments: Any, **keywords: Any) -> "DerivedDataset":
        result = getattr(tf.data.Dataset, name)(self, *arguments, **keywords)
        return DerivedDataset(result, self._record_dataset, (*self._calls, MethodCall(name, arguments, keywords)))

    method.__name__, method.__doc__ = name, getattr(tf.data.Dataset, name).__doc__
    return method


class DerivedDataset(internals.VariantDataset):
    """The batches of `origin`, a `RecordDataset`, after `calls`.

    A `RecordDataset` is one too. It has no `origin`, since a reference to itself would keep its memory in use.
    """

    def __init__(self, batches: tf.data.Dataset, origin: Any = None, calls: tuple[MethodCall, ...] = ()) -> None:
        self._origin, self._calls = origin, calls
        super().__init__(variant_of(batches), batches.element_spec, [batches])
        if origin is not None:
            self._add_follower(self)

    @property
    def _record_dataset(self) -> Any:
        return self if self._origin is None else self._origin

    @property
    def _methods(self) -> tuple[str, ...]:
        return tuple(call.name for call in self._calls)

    def _without_padding_rows(self) -> "DerivedDataset":
        return after_calls(self._origin._without_padding_rows(), self._calls)

    def _add_follower(self, follower: Follower) -> None:
        for sides in self._record_dataset._description.sides:
            sides.add(follower)

    def _rebuild(self) -> None:
        self.__dict__.update(vars(after_calls(self._origin, self._calls)))

    cache = _remembered("cache")
    filter = _remembered("filter")
    prefetch = _remembered("prefetch")
    rebatch = _remembered("rebatch")
    repeat = _remembered("repeat")
    shard = _remembered("shard")
    shuffle = _remembered("shuffle")
    skip = _remembered("skip")
    take = _remembered("take")
    with_options = _remembered("with_options")
    _map = _remembered("map")

    def map(self, map_func: Callable[..., Any], *arguments: Any, **keywords: Any) -> "DerivedDataset":
        return self._map(
            keras_checks.beside_padding(map_func, self._record_dataset._description), *arguments, **keywords
        )

    @property
    def element_spec(self) -> Any:
        spec = super().element_spec
        # Keras is about to fail, with the advice to call `batch`.
        if workers.is_sharded_by_keras() and is_keras_sharding() and tf.nest.flatten(spec)[0].shape[0] is None:
            raise ValueError(f"Keras itself can share only batches of a fixed size. {workers.DISTRIBUTE}")
        return spec

    def __iter__(self) -> Any:
        may_block = tf.executing_eagerly() and self._record_dataset._description.may_block
        return PlainIterator(self, may_block=True) if may_block else super().__iter__()

    def as_numpy_iterator(self) -> ArrayIterator:
        """One epoch as writable NumPy arrays, for a torch or JAX loop. It has a `len()` if the dataset has."""
        return ArrayIterator(self)

    def cardinality(self) -> tf.Tensor:
        if not (call := keras_call()):
            return super().cardinality()
        with tf.device(HOST):
            length = int(super().cardinality())
        workers.check_processes(call.purpose, self._record_dataset._positions, self._methods, length)
        keras_checks.check_devices(call, self)
        suited = keras_checks.suit_to_call(call, self, self.element_spec, length)
        call.read_instead(suited)
        return tf.data.Dataset.cardinality(suited)

    def __copy__(self) -> "DerivedDataset":
        twin: Any = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A dataset cannot be pickled or deep-copied. Call `parsed_tfrecords` with the same arguments where it is "
            "needed. To carry on from the same place, send `dataset.get_position()` and call `set_position` there."
        )
