"""Global batches, shared among the processes of a `keras.distribution` on JAX or torch.

A batch that does not divide among the replicas is put together again and given whole to each. That needs no padding,
so every loss, metric and statistic is what one device would get.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.internals.distribution import SharedInput, on_devices, replicated
from keras_dsops.internals.fit import keras_call
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import Description
from keras_dsops.messages import listing, warn
from keras_dsops.plan.window import WHOLE, Share
from keras_dsops.tfdata.derived import MethodCall
from keras_dsops.tfdata.elements import named_parts
from keras_dsops.tfdata.iterator import PlainIterator
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.training import process_steps
from keras_dsops.training.process_steps import ProcessShares
from keras_dsops.training.sized import SizedDataset, own_rows


@dataclasses.dataclass(eq=False, repr=False)
class ProcessDataset(SizedDataset, SharedInput):
    """What `distribute` returns for several processes. A plain loop gets this process's rows, as NumPy arrays.

    `read` is the share that `sized` holds: this process's, or the whole batch.
    """

    sized: tf.data.Dataset
    origin: RecordDataset
    shares: ProcessShares
    read: Share
    cursor: Cursor
    calls: tuple[MethodCall, ...] = ()

    def __post_init__(self) -> None:
        self.origin._add_follower(self)

    @classmethod
    def of(cls, dataset: RecordDataset, shares: ProcessShares, cursor: Cursor) -> "ProcessDataset":
        specs = [spec for _, spec in named_parts(dataset.element_spec)]
        has_one_shape = all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)
        # Else a batch is as wide as its longest row, which a process would not know from its own rows.
        read = shares.own if has_one_shape or _has_planned_widths(dataset._description) else WHOLE
        is_read_twice = shares.overlap or read.is_whole
        if is_read_twice and (cause := dataset._description.cause_of_unfixed_order):
            raise ValueError(
                f"These processes must read the same batches, but with {cause} their order is not fixed. Do without it."
            )
        if shares.overlap and any(member.has_state for member in dataset._pipeline.members):
            warn(
                "`transform` is random or has state, so the processes that hold one replica of the model may get "
                "different inputs. Move it into the model."
            )
        return cls(own_rows(dataset, read, cursor), dataset, shares, read, cursor)

    def _with(self, sized: tf.data.Dataset, calls: tuple[MethodCall, ...]) -> "ProcessDataset":
        return dataclasses.replace(self, sized=sized, calls=calls)

    def _again(self, origin: tf.data.Dataset) -> "ProcessDataset":
        return self.of(origin, self.shares, self.cursor)

    @property
    def element_spec(self) -> Any:
        return self.sized.element_spec[0]

    def cardinality(self) -> tf.Tensor:
        if request := keras_call():
            process_steps.prepare(request.model, self.shares.distribution, request.purpose)
        return super().cardinality()

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self._own_batches())

    def as_numpy_iterator(self) -> "_Epoch":
        return _Epoch(iter(self), self.__len__)

    def _own_batches(self) -> Iterator[tuple[Any, int]]:
        if names := [name for name, spec in named_parts(self.element_spec) if not _is_plain(spec)]:
            raise ValueError(
                f"Processes can share only dense numbers, which these are not: {listing(names)}. Leave them out with "
                "`inputs=`, or convert them with `ClassLabel`, `Padded` or `transform=`."
            )
        for batch, size in PlainIterator(self.sized, self.origin._description.may_block):
            rows = self.shares.own.rows(int(size))
            own = slice(rows.start, rows.stop) if self.read.is_whole else slice(len(rows))
            yield tf.nest.map_structure(lambda part, own=own: np.asarray(part)[own].copy(), batch), int(size)

    def device_batches(self) -> Iterator[Any]:
        shares, distribution = self.shares, self.shares.distribution
        for batch, size in self._own_batches():
            is_whole = bool(size % shares.own.replicas)
            if is_whole:
                batch = on_devices(
                    tf.nest.map_structure(shares.join, batch), lambda shape: replicated(distribution, len(shape))
                )
            else:
                batch = on_devices(batch, distribution.get_data_layout)
            yield process_steps.labelled(batch, shares, is_whole)


def _has_planned_widths(description: Description) -> bool:
    """Whether a worker's own rows of a batch are as wide as the whole batch."""
    is_changed = any(member.arguments.changes_batches for member in description.members)
    return not (description.features_of_unplanned_width or is_changed)


def _is_plain(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string


@dataclasses.dataclass(frozen=True)
class _Epoch(Iterator[Any]):
    batches: Iterator[Any]
    length: Callable[[], int]

    def __len__(self) -> int:
        return self.length()

    def __next__(self) -> Any:
        return next(self.batches)
