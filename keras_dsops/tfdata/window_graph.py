"""The graph around the Python readers: each window is read in parallel parts while the one before is served.

A window stays in one NumPy buffer. Only small chunks are copied into TensorFlow, because copying whole
windows costs more in page faults than parsing them does.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_dsops import ops
from keras_dsops.loader.raw import PACKED_DTYPES, RawRecords, pack, unpack
from keras_dsops.ops import stages
from keras_dsops.ops.python_calls import call_python
from keras_dsops.options import Tuning, parallel_calls
from keras_dsops.plan.window import Epoch
from keras_dsops.storage.buffers import reuse_temporaries, watched_integer
from keras_dsops.tfdata.base import PlanType, Reading, RecordSource, parsed_chunks
from keras_dsops.tfdata.chunks import Chunks, PassStart
from keras_dsops.tfdata.compiled import CompiledParser, numeric_keys
from keras_dsops.tfdata.decoding.parser import Parser

_COPIES_OF_A_CHUNK = 3
_NUMBER = tf.TensorSpec([], tf.int64)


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


class RawChunks(NamedTuple):
    """The graph passes on only a number for each chunk, so that any number of threads can `take` and cut them."""

    ids: tf.data.Dataset
    take: Callable[[int], RawRecords]

    def as_strings(self, reading: Reading[Any]) -> tf.data.Dataset:
        tuning = reading.tuning
        reuse_temporaries(_COPIES_OF_A_CHUNK * reading.chunking.batches * reading.chunking.batch_bytes)

        def strings(chunk_id: tf.Tensor) -> tf.Tensor:
            return unpack(*call_python(lambda number: pack(self.take(int(number))), [chunk_id], PACKED_DTYPES))

        return stages.apply(self.ids, strings, parallel_calls(tuning), tuning.deterministic, one_thread=False)

    def parsed(self, reading: Reading[Any]) -> Chunks:
        if reading.tuning.parser == "compiled" and numeric_keys(reading.parser):
            compiled, tuning = CompiledParser(reading.parser), reading.tuning
            parse = functools.partial(compiled.parse, self.take)
            if reading.parser.encoded_features:  # A chunk can be taken once, but is decoded twice if that fails.
                parsed = stages.apply(self.ids, parse, parallel_calls(tuning), tuning.deterministic, one_thread=False)
                return parsed_chunks(parsed, compiled.parser)
            return Chunks(self.ids, parse, has_control_flow=compiled.has_others).then(compiled.parser.columns)
        return reading.parsed(self.as_strings(reading))


def read_chunks(
    loaders: Callable[[Epoch, int], Iterator[WindowLoader]], start: PassStart, cycle_length: int
) -> RawChunks:
    """Several passes can be open at once, so the graph knows each by a number."""
    chunks: dict[int, tuple[LoadedWindow, slice]] = {}
    chunk_ids = itertools.count()
    passes: dict[int, _Pass] = {}
    pass_ids = itertools.count()

    def open_pass(epoch: Epoch, first_step: int) -> Iterator[int]:
        passes[pass_id := next(pass_ids)] = _Pass(loaders(epoch, first_step))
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
            chunks[chunk_id := next(chunk_ids)] = window, slice(begin, end)
            yield watched_integer(chunk_id, functools.partial(chunks.pop, chunk_id, None))  # In case it is never taken.

    def take(chunk_id: int) -> RawRecords:
        window, part = chunks.pop(chunk_id)
        chosen = window.order[part]
        return RawRecords(window.data, window.starts.take(chosen), window.lengths.take(chosen).astype(np.int64))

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
        return stages.flat_map(loaded, lambda pass_id: stages.from_python(serve, [pass_id], _NUMBER))

    return RawChunks(stages.flat_map(start.from_python(open_pass, _NUMBER), chunks_of_pass), take)


class WindowSource(RecordSource[PlanType]):
    """One that reads windows into NumPy memory."""

    @abc.abstractmethod
    def loaders(self, reading: Reading[PlanType]) -> Callable[[Epoch, int], Iterator[WindowLoader]]:
        """A function from an epoch and a first step to the loaders of that pass."""

    def reads_at_once(self, tuning: Tuning) -> int:
        return tuning.cycle_length

    def records(self, reading: Reading[PlanType], start: PassStart) -> tf.data.Dataset:
        return read_chunks(self.loaders(reading), start, self.reads_at_once(reading.tuning)).as_strings(reading)

    def chunks(self, reading: Reading[PlanType], start: PassStart) -> Chunks:
        return read_chunks(self.loaders(reading), start, self.reads_at_once(reading.tuning)).parsed(reading)

    def ways_to_speed_up(self, parser: Parser, tuning: Tuning) -> list[str]:
        is_mostly_parsing = tuning.parser != "compiled" and numeric_keys(parser) and not parser.decodes_one_by_one
        return ['`Tuning(parser="compiled")`'] * bool(is_mostly_parsing) + super().ways_to_speed_up(parser, tuning)
