"""Global batches, cut up by replica and fed through a MultiDeviceIterator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops.internals.distribution import GuardedInput
from keras_dsops.internals.fit import model_that_asks
from keras_dsops.ops import internals, stages
from keras_dsops.ops.multi_device import HOST, MultiDeviceIterator
from keras_dsops.ops.python_calls import interruptibly
from keras_dsops.ops.rows import rows_of
from keras_dsops.plan.window import Share
from keras_dsops.tfdata.derived import DerivedDataset, MethodCall
from keras_dsops.tfdata.weights import zero_weights
from keras_dsops.training.model import Step, prepare_model
from keras_dsops.training.sized import SizedDataset


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How global batches are shared among replicas.

    Attributes:
        share: This worker's replicas.
        needs_fillers: Whether a batch may have fewer rows than there are replicas.
        may_block: As in `Source`.
        again: Distributes another form of the same data in the same way.
    """

    strategy: tf.distribute.Strategy
    share: Share
    needs_padding_rows: bool
    may_block: bool
    again: Callable[[Any], "DistributedDataset"]


class DistributedDataset(SizedDataset, GuardedInput):
    """What `distribute` returns for a `tf.distribute` strategy.

    A custom loop gets plain batches from it, and a prepared model gets `Step`s. A model that is already prepared
    asks for those with `for_model`. Any other is found on the stack and prepared, or else Keras rejects the dataset.
    """

    def __init__(
        self, sized: tf.data.Dataset, sharing: Sharing, origin: tf.data.Dataset, calls: tuple[MethodCall, ...] = ()
    ) -> None:
        self.sized, self._sharing = sized, sharing
        self.origin, self.calls = origin, calls
        self._by_replica: dict[bool, tf.data.Dataset] = {}
        self._is_for_model = False
        if isinstance(origin, DerivedDataset):
            origin._add_follower(self)

    def __repr__(self) -> str:
        # Keras quotes this when it rejects the dataset.
        return "<the result of `distribute`; if Keras rejects it, call `keras_dsops.prepare_model(model)` first>"

    def for_model(self, model: Any) -> "DistributedDataset":
        self._check_strategy(model)
        twin = DistributedDataset(self.sized, self._sharing, self.origin, self.calls)
        twin._by_replica, twin._is_for_model = self._by_replica, True
        return twin

    def admits_keras(self) -> bool:
        """Whether a prepared model is asking. One that is found on the stack is prepared now."""
        if (model := model_that_asks()) is not None:
            self._check_strategy(model)
            prepare_model(model)
        return self._is_for_model or model is not None

    def _check_strategy(self, model: Any) -> None:
        if model.distribute_strategy is not self._sharing.strategy:
            raise ValueError("The model was not created in the scope of the strategy given to `distribute`.")

    @property
    def element_spec(self) -> Any:
        share = self._sharing.share
        return internals.per_replica_spec(self._cut(for_keras=False).element_spec, share.stop - share.first)

    @tf.autograph.experimental.do_not_convert
    def __iter__(self) -> Any:
        for_keras = self.admits_keras()
        iterator = MultiDeviceIterator(self._cut(for_keras), self._sharing.strategy)
        return KerasSteps(iterator, self._sharing) if for_keras else iterator

    def _cut(self, for_keras: bool) -> tf.data.Dataset:
        if for_keras not in self._by_replica:
            with tf.init_scope(), tf.device(HOST), internals.tracing(own_code=True):
                self._by_replica[for_keras] = _replica_batches(self.sized, self._sharing, for_keras)
        return self._by_replica[for_keras]

    def _with(self, sized: tf.data.Dataset, calls: tuple[MethodCall, ...]) -> "DistributedDataset":
        result = DistributedDataset(sized, self._sharing, self.origin, calls)
        result._is_for_model = self._is_for_model  # Keras maps its input if it has a `class_weight`.
        return result

    def _again(self, origin: tf.data.Dataset) -> "DistributedDataset":
        result = self._sharing.again(origin)
        result._is_for_model = self._is_for_model
        return result


class KerasSteps:
    """The iterator that a prepared model reads."""

    def __init__(self, iterator: MultiDeviceIterator, sharing: Sharing) -> None:
        self.iterator, self._sharing = iterator, sharing

    def __iter__(self) -> "KerasSteps":
        return self

    def __next__(self) -> Step:
        values = interruptibly(self.iterator.__next__) if self._sharing.may_block else next(self.iterator)
        return Step(*values, has_padding_rows=self._sharing.needs_padding_rows)  # type: ignore[misc]


def _replica_batches(sized: tf.data.Dataset, sharing: Sharing, for_keras: bool) -> tf.data.Dataset:
    share = sharing.share

    def cut(element: Any, size: tf.Tensor) -> tf.data.Dataset:
        def bound(replica: Any) -> tf.Tensor:
            return share.first_row(replica, size)

        def rows_of_replica(replica: tf.Tensor) -> Any:
            start, rows = bound(replica) - bound(share.first), bound(replica + 1) - bound(replica)
            has_label = type(element) is tuple and len(element) in (2, 3)
            if not (sharing.needs_padding_rows and (has_label or for_keras)):
                part = rows_of(element, start, start + rows)
            else:
                # An empty batch would turn BatchNormalization's statistics into NaN.
                start = tf.where(rows > 0, start, tf.zeros_like(start))
                part = rows_of(element, start, start + tf.maximum(rows, 1))
                if has_label and not for_keras:
                    x, y, *weight = part
                    part = (x, y, zero_weights(y, weight[0] if weight else None, tf.range(tf.maximum(rows, 1)) < rows))
            return (part, rows, size) if for_keras else part

        return stages.apply(tf.data.Dataset.range(share.first, share.stop), rows_of_replica)

    return stages.flat_map(sized, cut)
