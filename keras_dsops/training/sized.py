"""One worker's rows of each batch, with the number of rows in the global batch."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_dsops.internals.fit import keras_call
from keras_dsops.loader.cursor import Cursor
from keras_dsops.ops import internals, stages
from keras_dsops.ops.multi_device import HOST
from keras_dsops.ops.rows import row_count
from keras_dsops.plan.window import Share
from keras_dsops.tfdata import keras_checks
from keras_dsops.tfdata.derived import DerivedDataset, MethodCall, after_calls, offer_of
from keras_dsops.tfdata.passes import PassStart, passes
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.weights import zero_weights


def whole_batches(dataset: tf.data.Dataset) -> tf.data.Dataset:
    with internals.tracing(own_code=True):
        return stages.apply(
            dataset,
            lambda *parts: (element := parts if type(dataset.element_spec) is tuple else parts[0], row_count(element)),
        )


def own_rows(dataset: RecordDataset, share: Share, cursor: Cursor) -> tf.data.Dataset:
    """Only those rows are read. A worker that has none in a batch gets one filler."""
    description = dataset._description
    own_pass = dataset._pipeline.like(description.for_share(share)).one_pass
    batch_size, steps, last = (
        description.batch_spec.batch_size,
        description.plan.steps or 0,
        description.last_batch_size or 0,
    )
    ends_with_only_padding_rows = (
        description.is_padded and description.short_rows and not share.rows(description.short_rows)
    )

    def with_size(element: Any, step: tf.Tensor) -> Any:
        if ends_with_only_padding_rows:
            x, y, weight = element
            element = x, y, zero_weights(y, weight, tf.fill([len(share.rows(batch_size))], step < steps - 1))
        return element, tf.where(step < steps - 1, np.int64(batch_size), np.int64(last))

    def sized_pass(start: PassStart) -> tf.data.Dataset:
        return stages.apply(tf.data.Dataset.zip(own_pass(start), start.steps()), with_size)

    return passes(cursor, sized_pass, steps)


class SizedDataset:
    """What `distribute` returns, under any backend.

    Attributes:
        sized: What `whole_batches` or `own_rows` gave, after `calls`.
        origin: What was distributed.
        calls: The methods that were called since.
    """

    sized: tf.data.Dataset
    origin: tf.data.Dataset
    calls: tuple[MethodCall, ...]

    def _with(self, sized: tf.data.Dataset, calls: tuple[MethodCall, ...]) -> Self:
        raise NotImplementedError

    def _again(self, origin: tf.data.Dataset) -> Self:
        """Distributes another form of the same data in the same way."""
        raise NotImplementedError

    def _rebuild(self) -> None:
        with tf.device(HOST):
            self.__dict__.update(vars(after_calls(self._again(self.origin), self.calls)))

    def __len__(self) -> int:
        with tf.device(HOST):
            return len(self.sized)

    def __bool__(self) -> bool:
        return True

    @property
    def later_stages(self) -> tuple[str, ...]:
        return tuple(call.name for call in self.calls)

    def cardinality(self) -> tf.Tensor:
        dataset = self
        if isinstance(self.origin, DerivedDataset) and (request := keras_call()):
            dataset = keras_checks.fit_to_call(request, self._offer())
        with tf.device(HOST):
            return dataset.sized.cardinality()

    def _offer(self) -> keras_checks.Offer:
        undistributed = offer_of(self.origin)

        def without_padding_rows() -> SizedDataset:
            with tf.device(HOST):
                return after_calls(self._again(undistributed.without_padding_rows()), self.calls)

        with tf.device(HOST):
            length = int(self.sized.cardinality())
        calls, spec = (*undistributed.calls, *self.later_stages), self.sized.element_spec[0]
        return keras_checks.Offer(self, undistributed.origin, calls, spec, length, without_padding_rows)

    def map(self, map_func: Callable[..., Any], *arguments: Any, **keywords: Any) -> Self:
        """Maps batches before they are cut up. It must keep their number of rows."""
        if isinstance(self.origin, DerivedDataset):
            map_func = keras_checks.beside_padding(map_func, offer_of(self.origin).description)

        def mapped(element: Any, size: tf.Tensor) -> Any:
            return map_func(*element) if type(element) is tuple else map_func(element), size

        with tf.device(HOST):
            sized = self.sized.map(mapped, *arguments, **keywords)
        return self._with(sized, (*self.calls, MethodCall("map", (map_func, *arguments), keywords)))

    def prefetch(self, buffer_size: int, name: str | None = None) -> Self:
        return self._then("prefetch", buffer_size, name)

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        return self._then("repeat", count, name)

    def take(self, count: int, name: str | None = None) -> Self:
        return self._then("take", count, name)

    def _then(self, method: str, *arguments: Any) -> Self:
        call = MethodCall(method, arguments, {})
        with tf.device(HOST):
            return self._with(after_calls(self.sized, [call]), (*self.calls, call))
