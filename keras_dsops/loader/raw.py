"""Records that lie in NumPy memory, and how they get into the graph without holding the GIL."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_dsops.plan.blocks import starts_of
from keras_dsops.storage.buffers import ALIGNMENT, Buffers

_LONGEST_TILE = 2**14
_MOST_PACKED_BYTES = 2**30  # A serialized tensor must stay under 2 GiB.


class RawRecords(NamedTuple):
    """Record `i` is `lengths[i]` bytes of `data` from `starts[i]`."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class RecordBuffers(Buffers):
    """One window is served while the next is read, and the last chunks of the one before may still be in use."""

    def __init__(self) -> None:
        super().__init__(spares=3, is_mapped=True)

    def lend(self, size: int) -> np.ndarray:
        """A tile may reach past the last record."""
        return super().lend(size + _LONGEST_TILE)


PACKED_DTYPES = [tf.uint8, tf.int32, tf.int32, tf.string]


def copy_records(records: RawRecords) -> RawRecords:
    """The same records, side by side. NumPy copies only items of one size at once, so each is one or more tiles."""
    data, starts, lengths = records
    longest, mean = int(lengths.max(initial=1)), int(lengths.sum()) // max(len(lengths), 1)
    if longest <= min(mean + mean // 4 + 32, _LONGEST_TILE):
        tile, sources, firsts = longest, starts, np.arange(len(starts))
    else:
        tile = min(mean // 4 + 32, _LONGEST_TILE)
        counts = -(-lengths // tile)
        firsts = starts_of(counts)
        sources = np.repeat(starts - firsts * tile, counts) + np.arange(counts.sum()) * tile
    tiles = np.ndarray((len(data) - tile + 1,), (np.void, tile), data, strides=(1,))
    # Spare tiles come first, so that the result can start on an aligned byte. TensorFlow would copy any other.
    spare = -(-ALIGNMENT // tile)
    copied = tiles[np.concatenate([np.zeros(spare, np.int64), sources])].view(np.uint8)
    skipped = -copied.ctypes.data % ALIGNMENT
    return RawRecords(copied[skipped:], firsts * tile + (spare * tile - skipped), lengths)


def pack(records: RawRecords) -> list[np.ndarray]:
    """Arrays for `unpack`. Only if the records are too large for one array are they Python strings."""
    if records.lengths.sum() <= _MOST_PACKED_BYTES:
        data, starts, lengths = copy_records(records)
        return [data, starts.astype(np.int32), lengths.astype(np.int32), np.zeros(0, object)]
    bounds = zip(records.starts.tolist(), (records.starts + records.lengths).tolist(), strict=True)
    strings = np.array([records.data[start:stop].tobytes() for start, stop in bounds], object)
    return [np.zeros(0, np.uint8), np.zeros(0, np.int32), np.zeros(0, np.int32), strings]


def unpack(packed: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor, strings: tf.Tensor) -> tf.Tensor:
    """A vector of records. No op turns bytes into a string, but a serialized tensor is a string that ends in them."""
    whole = tf.io.serialize_tensor(packed)
    header = tf.strings.length(whole) - tf.size(packed)
    cut = tf.strings.substr(whole, tf.reshape(starts, [-1]) + header, tf.reshape(lengths, [-1]))
    return tf.cond(tf.size(strings) > 0, lambda: tf.reshape(strings, [-1]), lambda: cut)
