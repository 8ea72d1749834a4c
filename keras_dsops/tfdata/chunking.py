"""How many batches are parsed together. A call and a tensor cost much, so small batches are cut from larger chunks."""

import dataclasses

import tensorflow as tf

from keras_dsops.ops import stages
from keras_dsops.ops.rows import in_slices
from keras_dsops.options import Tuning, parallel_calls

_MOST_ROWS = 16384
_MOST_BYTES = 2**23
_LARGE_TENSOR_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Chunking:
    """A chunk is `batches` batches of `batch_rows` rows, each of which takes about `row_bytes` of memory.

    A source of a mix has `is_cut` false. Its `batch_rows` is a mean, and its chunks are passed on whole, and in order.
    A chunk that is not `is_finished_whole` stays in columns until it is cut, since each batch has a width of its own.
    """

    batch_rows: int
    row_bytes: int
    batches: int = 1
    is_cut: bool = True
    is_finished_whole: bool = True

    @classmethod
    def within_budget(cls, batch_rows: int, row_bytes: int, tuning: Tuning, holds_windows: bool) -> "Chunking":
        # Parsing and decoding each work on `parallel_calls` chunks, and two more wait before and after each.
        in_flight = 2 * (parallel_calls(tuning) + 2)
        # Two windows take half of the budget, and chunks a quarter. With no windows, chunks can be twice as large.
        room = min(_MOST_BYTES, tuning.memory_budget // 4 // in_flight) * (1 if holds_windows else 2)
        return cls(batch_rows, row_bytes, max(min(_MOST_ROWS // batch_rows, room // (batch_rows * row_bytes)), 1))

    @property
    def rows(self) -> int:
        return self.batches * self.batch_rows

    @property
    def batch_bytes(self) -> int:
        return self.batch_rows * self.row_bytes

    @property
    def elements(self) -> int:
        """How many are made of a chunk."""
        return 1 if self.is_finished_whole and not self.is_cut else self.batches

    @property
    def elements_ahead(self) -> int:
        """How many to keep ready: those of two chunks, unless a chunk is a whole window."""
        return min(2 * self.elements, max(4 * _MOST_BYTES // self.batch_bytes, 2))

    def cut(self, chunks: tf.data.Dataset) -> tf.data.Dataset:
        """From chunks to batches. `rebatch` copies, but costs less for each tensor than slices do."""
        if self.elements == 1:
            return chunks
        if self.batch_bytes < _LARGE_TENSOR_BYTES * len(tf.nest.flatten(chunks.element_spec)):
            return chunks.rebatch(self.batch_rows)
        return stages.flat_map(chunks, lambda *parts: in_slices(parts if len(parts) > 1 else parts[0], self.batch_rows))


def bulk_rows(row_bytes: int) -> int:
    """A batch size for passes whose batches no model sees."""
    return min(max(_MOST_BYTES // row_bytes, 1), _MOST_ROWS)
