"""The graph around the Python readers: each window is read in parallel parts while the one before is served.

A window stays in one NumPy buffer. Only small chunks are copied into TensorFlow, because copying whole
windows costs more in page faults than parsing them does.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_dsops import ops
from keras_dsops.batches.assembly import PassStart
from keras_dsops.ops import stages
from keras_dsops.ops.buffers import Buffers
from keras_dsops.ops.python_calls import call_python

_NUMBER, _STRINGS = tf.TensorSpec([], tf.int64), tf.TensorSpec([None], tf.string)
_MAX_ROW_BYTES = 2048
_MAX_MEAN_FILLER_BYTES = 512
# Field 15, length-delimited, and then a length of two bytes.
_FILLER_TAG, _FILLER_HEADER_BYTES = 15 << 3 | 2, 3


class WindowBuffers(Buffers):
    """One window is served while the next is read."""

    def __init__(self) -> None:
        super().__init__(spares=2)

    def lend(self, size: int) -> np.ndarray:
        """A row may reach past the last record."""
        return super().lend(size + _MAX_ROW_BYTES)


class LoadedWindow(NamedTuple):
    """Record `i` is `lengths[i]` bytes of `data` from `starts[i]`. `order` and `chunk_starts` are as in `Window`."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    order: np.ndarray
    chunk_starts: np.ndarray


class WindowLoader(Protocol):
    parts: int

    def read(self, part: int) -> None:
        """May run for several parts at once."""

    def finish(self) -> LoadedWindow:
        """Runs after all reads, and before the next loader is asked for."""


class _Pass:
    def __init__(self, loaders: Iterator[WindowLoader]) -> None:
        self.loaders = loaders
        self.loader: WindowLoader
        self.loaded: list[LoadedWindow] = []


def read_chunks(
    loaders: Callable[[int, int], Iterator[WindowLoader]], start: PassStart, cycle_length: int
) -> tf.data.Dataset:
    """Vectors of records. Several passes can be open at once, so the graph knows each by a number."""
    passes: dict[int, _Pass] = {}
    pass_ids = itertools.count()

    def open_pass(epoch_seed: int, first_step: int) -> Iterator[int]:
        passes[pass_id := next(pass_ids)] = _Pass(loaders(epoch_seed, first_step))
        try:
            yield pass_id
        finally:
            del passes[pass_id]

    def parts_of_each_window(pass_id: int) -> Iterator[int]:
        current = passes[pass_id]
        for loader in current.loaders:
            current.loader = loader
            yield loader.parts

    def read(pass_id: np.int64, part: np.int64) -> np.int64:
        passes[int(pass_id)].loader.read(int(part))
        return part

    def finish(pass_id: np.int64, _parts_read: np.ndarray) -> np.int64:
        current = passes[int(pass_id)]
        current.loaded.append(current.loader.finish())
        return pass_id

    def serve(pass_id: int) -> Iterator[np.ndarray]:
        window = passes[pass_id].loaded.pop(0)
        for begin, end in itertools.pairwise(window.chunk_starts.tolist()):
            chosen = window.order[begin:end]
            yield _strings(window.data, window.starts.take(chosen), window.lengths.take(chosen))

    def call(function: Callable[..., np.int64], *arguments: tf.Tensor) -> tf.Tensor:
        return tf.reshape(call_python(function, arguments, tf.int64), [])

    def chunks_of_pass(pass_id: tf.Tensor) -> tf.data.Dataset:
        def load(parts: tf.Tensor) -> tf.data.Dataset:
            done = ops.parallel_interleave(
                tf.data.Dataset.range(parts),
                lambda part: tf.data.Dataset.from_tensors(call(read, pass_id, part)),
                cycle_length,
                prefetch_input_elements=0,
            )
            return stages.apply(done.batch(parts), lambda parts_read: call(finish, pass_id, parts_read))

        loaded = stages.flat_map(stages.from_python(parts_of_each_window, [pass_id], _NUMBER), load).prefetch(1)
        return stages.flat_map(loaded, lambda pass_id: stages.from_python(serve, [pass_id], _STRINGS))

    return stages.flat_map(stages.from_python(open_pass, start, _NUMBER), chunks_of_pass)


def _strings(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The records, as an array that TensorFlow turns into strings.

    A Python object for each small record costs as much as parsing it. So those are copied as rows of one
    width, and the rest of each row is declared an unknown protobuf field, which parsers pass over.
    """
    width = int(lengths.max()) + _FILLER_HEADER_BYTES + 1
    if width > min(_MAX_ROW_BYTES, lengths.mean() + _MAX_MEAN_FILLER_BYTES):
        view, bounds = data.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.array([view[start:stop].tobytes() for start, stop in bounds], object)
    rows = np.ndarray((len(data) - width + 1,), (np.void, width), data, strides=(1,))[starts]
    flat, ends = rows.view(np.uint8), np.arange(len(starts)) * width + lengths
    filler = width - _FILLER_HEADER_BYTES - lengths
    flat[ends], flat[ends + 1], flat[ends + 2] = _FILLER_TAG, filler & 127 | 128, filler >> 7
    flat[width - 1 :: width] = 1  # Trailing zeros would be stripped.
    return rows.view((np.bytes_, width))
