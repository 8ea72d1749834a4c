"""A `RecordDataset`, shared among the processes of a `keras.distribution` on JAX or torch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from keras_dsops.datasets.processes import Processes, check_shareable, prepare
from keras_dsops.internals.distribution import read_from_devices
from keras_dsops.internals.fit import KerasCall
from keras_dsops.loader.cursor import Cursor
from keras_dsops.tfdata import intake
from keras_dsops.tfdata.iterator import PlainIterator
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.training.replicas import SharedDataset


class ProcessDataset(SharedDataset):
    """What `distribute` returns for several processes. A plain loop gets this process's rows, as NumPy arrays."""

    def __init__(self, origin: RecordDataset, processes: Processes, cursor: Cursor) -> None:
        self._processes = processes
        super().__init__(origin, processes.workers, processes.share, cursor)

    @property
    def element_spec(self) -> Any:
        return self.sized.element_spec[0]

    def _take_in(self, call: KerasCall) -> None:
        prepare(call.model, self._processes.distribution, call.purpose)
        dataset = intake.take_in(call, self)
        read_from_devices(call, lambda: itertools.starmap(self._processes.on_devices, dataset._own_batches()))

    def __iter__(self) -> Iterator[Any]:
        read = functools.partial(self._peek_guard().read, self._own_batches().__next__)
        return (batch for batch, _ in iter(read, None))

    def as_numpy_iterator(self) -> "_SizedIterator":
        return _SizedIterator(iter(self), self.__len__)

    def _own_batches(self) -> Iterator[tuple[Any, int]]:
        check_shareable(self._specs)
        for batch, size in PlainIterator(self.sized, self.origin._description.may_block):
            yield self._processes.own_rows(batch, int(size)), int(size)


@dataclasses.dataclass(frozen=True)
class _SizedIterator(Iterator[Any]):
    batches: Iterator[Any]
    length: Callable[[], int]

    def __len__(self) -> int:
        return self.length()

    def __next__(self) -> Any:
        return next(self.batches)
