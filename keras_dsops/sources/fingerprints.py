"""How the portable reader tells that it reads the files that were indexed.

The index has CRCs, which no TensorFlow op computes. So the check has two halves:

- This process looks at each file's stamp, and compares the file with its index whenever that has moved.
- The reader, which on a worker may see another copy, compares a fingerprint of each span. That covers the length
  of every record, and the bytes of a sample: all of up to 64 MiB, else the start of each file. To cover more, the
  trainer would have to read the data that it has workers for.
"""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.catalog import changes, indexing
from keras_dsops.catalog.shards import sample_bytes_for
from keras_dsops.plan import hashing
from keras_dsops.records import framing
from keras_dsops.records.index import FileIndex

# A record counts as its length, plus its hash, plus its place in the span times this. No length is as large.
_PLACE_STEP = 2**32
_NO_HASHES = np.zeros(0, np.int64)


class Fingerprints:
    """What the reader should find in these files."""

    def __init__(self, indexes: Sequence[FileIndex]) -> None:
        self._indexes = indexes
        self._stamps = {index.path: index.stamp for index in indexes}
        self._hashes: dict[str, np.ndarray] = {}
        self._sample_bytes = sample_bytes_for([int(index.marks["offset"][-1]) for index in indexes])

    def check_files(self, files: Iterable[int]) -> None:
        """Raises if one of them has changed. Otherwise `of_span` is ready for them."""
        by_path = {self._indexes[file].path: self._indexes[file] for file in files}
        indexing.for_each_file(lambda path: self._check(by_path[path]), sorted(by_path))

    def of_span(self, file: int, first: int, count: int) -> tuple[int, int]:
        """The fingerprint of these records, and how many of them it covers by their bytes."""
        index = self._indexes[file]
        hashes = self._hashes.get(index.path, _NO_HASHES)[first : first + count]
        values = index.lengths[first : first + count] + np.arange(count, dtype=np.int64) * _PLACE_STEP
        values[: len(hashes)] += hashes
        return int(hashing.random_bits(0, values).view(np.int64).sum()), len(hashes)

    def _check(self, index: FileIndex) -> None:
        # A missing file is left to the reader, whose error also says whether it was a worker that missed it.
        with contextlib.suppress(FileNotFoundError):
            if (stamp := storage.stamp(index.path)) != self._stamps[index.path]:
                for _ in changes.checked_blocks(index):
                    pass
                self._stamps[index.path] = stamp
            if index.path not in self._hashes:
                self._hashes[index.path] = self._hash_start(index)

    def _hash_start(self, index: FileIndex) -> np.ndarray:
        hashes, size = [_NO_HASHES], 0
        with contextlib.closing(changes.checked_blocks(index, min(self._sample_bytes, framing.RUN_BYTES))) as blocks:
            for records, data in blocks:
                payloads = list(framing.payloads(data, index.lengths[records.start : records.stop]))
                hashes.append(_hash(tf.constant(np.array(payloads, object), tf.string)).numpy())
                if (size := size + len(data)) >= self._sample_bytes:
                    break
        return np.concatenate(hashes)


def of_spans(spans: tf.RaggedTensor, hashed: tf.Tensor) -> tf.Tensor:
    """The graph form of `Fingerprints.of_span`, for spans of which the first `hashed` records count by their bytes."""
    span = spans.value_rowids()
    places = tf.range(tf.size(span, tf.int64)) - tf.gather(spans.row_splits, span)
    hashes = _hash(spans.values) * tf.cast(places < tf.gather(hashed, span), tf.int64)
    values = tf.cast(tf.strings.length(spans.values), tf.int64) + places * _PLACE_STEP + hashes
    return tf.math.unsorted_segment_sum(_random_bits(values), span, tf.size(hashed))


def _hash(records: tf.Tensor) -> tf.Tensor:
    """FarmHash, which TensorFlow promises never to change."""
    return tf.strings.to_hash_bucket_fast(records, 2**62)


def _random_bits(counters: tf.Tensor) -> tf.Tensor:
    """The bits of `hashing.random_bits(0, counters)`, as int64."""

    def word(value: int) -> tf.Tensor:
        return tf.constant(np.uint64(value))

    words = tf.bitcast(counters, tf.uint64) * word(hashing.STEP)
    for shift, factor in hashing.ROUNDS:
        words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, word(shift))) * word(factor)
    return tf.bitcast(words, tf.int64)
