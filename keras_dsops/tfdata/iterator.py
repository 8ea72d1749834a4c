"""The iterators of a `RecordDataset`, and of what is made from one."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from keras_dsops.internals.fit import keras_calls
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


class PeekGuard:
    """Keeps a position that was set until one iterator goes beyond its first batch. `methods` lie between the two."""

    def __init__(self, cursor: Cursor | None, methods: Collection[str]) -> None:
        self._cursor, self._methods = cursor, methods  # The cursor is dropped once there is nothing to keep.
        self._kept: tuple[int, int] | None = None

    def read(self, get_next: Callable[[], Any]) -> Any:
        if (cursor := self._cursor) is None:
            return get_next()
        kept = self.use_up()
        restored = None if kept else cursor.restored
        try:
            batch = get_next()
        except (tf.errors.OutOfRangeError, StopIteration):
            if kept and "take" in self._methods:
                cursor.keep(kept)
            raise
        if restored:
            cursor.keep(restored, unless_open=self if "repeat" in self._methods else None)
        self._kept, self._cursor = restored, cursor if restored else None
        return batch

    def use_up(self) -> tuple[int, int] | None:
        kept, self._kept = self._kept, None
        if kept and self._cursor and self._cursor.restored in (kept, None):
            self._cursor.keep(None)
        return kept


class BatchIterator(PlainIterator):
    """Tells the cursor what is read. It counts batches only if no `methods` lie between, such as `"filter"`."""

    def __init__(
        self, dataset: tf.data.Dataset, cursor: Cursor, may_block: bool, methods: Collection[str] = ()
    ) -> None:
        super().__init__(dataset, may_block)
        self._cursor, calls = cursor, list(keras_calls())
        is_kerass = bool(calls) and not calls[0].is_in_callback
        trained_on = (call.dataset for call in calls if call.method == "fit" and call.is_in_callback)
        self._is_callbacks_look = not is_kerass and any(cursor in cursors_in(each) for each in trained_on)
        self._has_begun = False
        self._guard = PeekGuard(None if is_kerass or self._is_callbacks_look else cursor, methods)
        self._pass: Pass | None = None
        self._delivered: int | None = None if methods else 0

    def fetch(self) -> Any:
        try:
            tensors = self._guard.read(self._next_tensors if self._has_begun else self._begin)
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
        self._guard.use_up()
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


def cursors_in(given: Any) -> list[Cursor]:
    """Those of the datasets that some input of Keras is made from."""
    stages = internals.upstream(getattr(given, "origin", given))  # `origin` is what `distribute` was given.
    return [each._cursor for each in stages if hasattr(each, "_cursor")]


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
