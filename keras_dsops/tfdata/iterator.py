"""The iterators of a `RecordDataset`, and of what is made from one."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from keras_dsops.internals.fit import training_data_if_in_callback
from keras_dsops.loader.cursor import Cursor, Pass
from keras_dsops.ops import internals, stages
from keras_dsops.ops.python_calls import interruptibly, raise_if_data_error


class PlainIterator(internals.EagerIterator):
    """Rebuilds each batch's structure faster than tf.data does. If a read `may_block`, Ctrl-C is heard during it."""

    def __init__(self, dataset: tf.data.Dataset, may_block: bool) -> None:
        super().__init__(dataset)
        self._get_next, self._may_block = stages.next_tensors(self), may_block
        self._build = _builder(self.element_spec)

    def _next_tensors(self) -> list[tf.Tensor]:
        try:
            return interruptibly(self._get_next) if self._may_block else self._get_next()
        except tf.errors.InvalidArgumentError as error:
            raise_if_data_error(error)
            raise

    def fetch(self) -> Any:
        return self._build(iter(self._next_tensors()))

    def refuse_saving(self) -> NoReturn:
        raise TypeError(
            "An iterator of `parsed_tfrecords` cannot be pickled, copied or saved in a `tf.train.Checkpoint`. Save "
            "`dataset.get_position()`, a small JSON value, in its place; to carry on, call "
            "`dataset.set_position(position)` and then `iter(dataset)`. With `fit`, use `keras_dsops.callbacks.Resume`."
        )


class BatchIterator(PlainIterator):
    """Counts the batches it hands out."""

    def __init__(self, dataset: tf.data.Dataset, cursor: Cursor, may_block: bool) -> None:
        super().__init__(dataset, may_block)
        self._cursor = cursor
        self._is_callbacks_look = is_read_by_a_callback(dataset)
        self._has_begun = False
        self._pass: Pass | None = None
        self._delivered: int | None = 0

    def fetch(self) -> Any:
        try:
            tensors = self._next_tensors() if self._has_begun else self._begin()
        except tf.errors.OutOfRangeError:
            if self._pass:
                self._cursor.note_end(self._pass)
            raise
        if self._pass:
            self._cursor.note_batch(self._pass)
            if self._delivered is not None:
                self._pass.delivered = self._delivered = self._delivered + 1
        return self._build(iter(tensors))

    def _begin(self) -> list[tf.Tensor]:
        """The first read, during which the graph asks the cursor for a pass."""
        if self._is_callbacks_look:
            self._has_begun = True
            with self._cursor.free_pass():
                return self._next_tensors()
        earlier = self._cursor.current
        tensors = self._next_tensors()
        self._has_begun = True
        if self._delivered is not None:  # Otherwise a `tf.function` may have begun the pass long ago.
            self._pass = self._cursor.claim_newest(self, earlier)
        return tensors

    def on_graph_use(self) -> None:
        self._delivered = None
        if self._pass:
            self._pass.delivered = None


class ArrayIterator(tf.data.NumpyIterator):
    """Has the dataset's length, and gives writable arrays: torch warns of others, and no loop can change them."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__(dataset)
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        batch = super().__next__()
        # Copied, since a tensor's memory may be shared with a cache, or with other batches.
        return tf.nest.map_structure(lambda part: part.copy() if isinstance(part, np.ndarray) else part, batch)


def is_read_by_a_callback(dataset: tf.data.Dataset) -> bool:
    """Whether a callback is reading what its `fit` trains on, which must not change the order of training."""
    trained_on = training_data_if_in_callback()
    trained_on = getattr(trained_on, "origin", trained_on)  # What `distribute` was given.
    return any(each is dataset for each in internals.upstream(trained_on))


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
