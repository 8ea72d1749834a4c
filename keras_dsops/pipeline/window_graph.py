"""The graph around the Python readers: a window is read in parallel parts, and cut by one op a chunk."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import tensorflow as tf

from keras_dsops import ops


class WindowJob(Protocol):
    parts: int

    def read(self, part: int) -> bytes:
        """May run for several parts at once."""

    def arrange(self) -> tuple[np.ndarray, np.ndarray]:
        """After all reads: each record's start in the joined parts, and its length, in the order delivered."""


def read_chunks(
    jobs: Callable[[int, int], Iterator[WindowJob]], key: tf.Tensor, start: tf.Tensor, rows: int, cycle_length: int
) -> tf.data.Dataset:
    """Vectors of up to `rows` records. A job is asked for only when the one before has been arranged."""
    # The generator's frame is what keeps a job alive, so nothing outlasts an abandoned iterator.
    running: weakref.WeakValueDictionary[int, WindowJob] = weakref.WeakValueDictionary()
    tickets = itertools.count()

    def announce(key: np.int64, start: np.int64) -> Iterator[tuple[int, int]]:
        for job in jobs(int(key), int(start)):
            running[ticket := next(tickets)] = job
            yield ticket, job.parts

    def read(ticket: np.int64, part: np.int64) -> np.ndarray:
        return np.array(running[int(ticket)].read(int(part)), object)

    def arrange(ticket: np.int64) -> tuple[np.ndarray, np.ndarray]:
        return running[int(ticket)].arrange()

    def load(ticket: tf.Tensor, parts: tf.Tensor) -> tf.data.Dataset:
        def read_part(part: tf.Tensor) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensors(tf.numpy_function(read, [ticket, part], tf.string))

        def join(pieces: tf.Tensor) -> tuple[tf.Tensor, ...]:
            starts, lengths = tf.numpy_function(arrange, [ticket], [tf.int64, tf.int64])
            return tf.strings.reduce_join(pieces), tf.reshape(starts, [-1]), tf.reshape(lengths, [-1])

        pieces = ops.parallel_interleave(
            tf.data.Dataset.range(parts), read_part, cycle_length, prefetch_input_elements=0, deterministic=True
        )
        return pieces.batch(parts).map(join)

    def cut(data: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> tf.data.Dataset:
        def chunk(first: tf.Tensor) -> tf.Tensor:
            records = tf.strings.substr(data, starts[first : first + rows], lengths[first : first + rows])
            return tf.reshape(records, [-1])

        return tf.data.Dataset.range(0, tf.size(starts, tf.int64), rows).map(chunk)

    scalar = tf.TensorSpec([], tf.int64)
    announced = tf.data.Dataset.from_generator(announce, args=(key, start), output_signature=(scalar, scalar))
    return announced.flat_map(load).prefetch(1).flat_map(cut)
