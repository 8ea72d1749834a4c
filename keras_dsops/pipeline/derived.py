"""Datasets that remember the `RecordDataset` they were made from, so that its guarantees reach Keras through them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.internals.keras_requests import keras_request
from keras_dsops.ops.common import variant_of
from keras_dsops.pipeline import keras_input


@dataclasses.dataclass(frozen=True)
class MethodCall:
    """A call such as `.prefetch(2)`, which can be made again on another dataset."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def on(self, dataset: Any) -> Any:
        return getattr(dataset, self.name)(*self.arguments, **self.keywords)


def _remembered(name: str) -> Callable[..., "DerivedDataset"]:
    def method(self: "DerivedDataset", *arguments: Any, **keywords: Any) -> "DerivedDataset":
        result = getattr(tf.data.Dataset, name)(self, *arguments, **keywords)
        return DerivedDataset(result, self.origin, (*self.later_calls, MethodCall(name, arguments, keywords)))

    method.__name__, method.__doc__ = name, getattr(tf.data.Dataset, name).__doc__
    return method


class DerivedDataset(internals.VariantDataset):
    """The batches of `origin`, a `RecordDataset`, after `later_calls`."""

    def __init__(self, batches: tf.data.Dataset, origin: Any = None, later_calls: tuple[MethodCall, ...] = ()) -> None:
        self._origin, self.later_calls = origin, later_calls
        super().__init__(variant_of(batches), batches.element_spec, [batches])

    @property
    def origin(self) -> Any:
        # A dataset that referred to itself would keep its memory until the next full collection.
        return self if self._origin is None else self._origin

    cache = _remembered("cache")
    filter = _remembered("filter")
    prefetch = _remembered("prefetch")
    repeat = _remembered("repeat")
    shuffle = _remembered("shuffle")
    skip = _remembered("skip")
    take = _remembered("take")
    with_options = _remembered("with_options")
    _map = _remembered("map")

    def map(self, map_func: Callable[..., Any], *arguments: Any, **keywords: Any) -> "DerivedDataset":
        return self._map(keras_input.beside_padding(map_func, self.origin._recipe), *arguments, **keywords)

    def cardinality(self) -> tf.Tensor:
        dataset = self
        if request := keras_request():
            recipe = self.origin._recipe
            keras_input.check_devices(request, recipe, self.element_spec, is_direct=not self.later_calls)
            dataset = keras_input.fit_to_request(request, self, recipe, self.element_spec, self.origin._without_fillers)
        return dataset.length()

    def length(self) -> tf.Tensor:
        """The cardinality, with no regard to who asks."""
        return super().cardinality()

    def __copy__(self) -> "DerivedDataset":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A dataset cannot be pickled or deep-copied. Call `parsed_tfrecords` with the same arguments where it is "
            "needed. To carry on from the same place, send `dataset.get_position()` and call `set_position` there."
        )
