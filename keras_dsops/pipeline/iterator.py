"""The iterator of a `RecordDataset`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.ops import stages
from keras_dsops.ops.python_calls import interruptibly
from keras_dsops.pipeline.cursor import Cursor, Pass


class BatchIterator(internals.EagerIterator):
    """Counts the batches it hands out, and rebuilds each one's structure faster than tf.data does."""

    def __init__(self, dataset: tf.data.Dataset, cursor: Cursor, may_block: bool) -> None:
        super().__init__(dataset)
        self._cursor = cursor
        self._pass: Pass | None = None
        self._delivered: int | None = 0
        self._next_tensors = stages.next_tensors(self)
        if may_block:
            self._next_tensors = functools.partial(interruptibly, self._next_tensors)
        self._build = _builder(self.element_spec)

    def fetch(self) -> Any:
        element = self._build(iter(self._next_tensors()))
        self._pass = self._pass or self._cursor.current
        if self._pass and self._delivered is not None:
            self._pass.delivered = self._delivered = self._delivered + 1
        return element

    def on_graph_use(self) -> None:
        self._delivered = None
        if self._pass:
            self._pass.delivered = None


def _builder(spec: Any) -> Callable[[Iterator[tf.Tensor]], Any]:
    if isinstance(spec, tf.TensorSpec):
        return next
    if type(spec) is tuple:
        parts = [_builder(part) for part in spec]
        return lambda tensors: tuple([part(tensors) for part in parts])
    if type(spec) is dict:
        fields = [(key, _builder(spec[key])) for key in sorted(spec)]
        return lambda tensors: {key: part(tensors) for key, part in fields}
    count = len(internals.output_signature(spec)["output_types"])
    return lambda tensors: internals.from_tensor_list(spec, [next(tensors) for _ in range(count)])
