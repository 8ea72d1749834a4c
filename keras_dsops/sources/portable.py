"""Reads a window with TensorFlow's ops alone, so that a process without this package can run it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops import ops, storage
from keras_dsops.batches.arranged import ARRANGEMENT_SPEC
from keras_dsops.batches.chunks import PassStart
from keras_dsops.catalog.layout import Layout, StoredBlock
from keras_dsops.catalog.shards import Shard
from keras_dsops.ops import stages
from keras_dsops.ops.common import require
from keras_dsops.plan.window import Epoch, Window, WindowPlan, windows_for
from keras_dsops.sources.base import Reading
from keras_dsops.sources.fingerprints import Fingerprints, of_spans
from keras_dsops.sources.seekable import SeekableSource

_INTS, _STRINGS = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.string)

# A window as tensors. A span is neighbouring blocks of a file, which are read in one go. Its fingerprint covers the
# bytes of its first `span_hashed` records. `order` counts all records of the spans, laid end to end.
WINDOW_SPEC = {
    "span_path": _STRINGS,
    "span_compression": _STRINGS,
    "span_offset": _INTS,
    "span_records": _INTS,
    "span_fingerprint": _INTS,
    "span_hashed": _INTS,
    "order": tf.TensorSpec([None], tf.int32),
    "chunk_starts": _INTS,
    "first_step": tf.TensorSpec([], tf.int64),
    **ARRANGEMENT_SPEC._asdict(),
}


class PortableSource(SeekableSource):
    def __init__(self, shards: Sequence[Shard], window_bytes: int) -> None:
        super().__init__(shards, window_bytes)
        self._fingerprints = Fingerprints(self.layout.indexes)

    def records(self, reading: Reading[WindowPlan], start: PassStart) -> tf.data.Dataset:
        def encoded_windows(epoch: Epoch, first_step: int) -> Iterator[dict[str, np.ndarray]]:
            encoder = WindowEncoder(self.layout, self._fingerprints, reading.chunking.batches)
            return map(encoder.encode, windows_for(reading.plan, epoch, first_step, reading.share))

        windows = start.from_python(encoded_windows, WINDOW_SPEC)
        loaded = stages.flat_map(windows, lambda window: load_window(window, reading.tuning.cycle_length))
        return cut_into_chunks(loaded.prefetch(1))


class WindowEncoder:
    """Turns the windows of one pass into `WINDOW_SPEC`, once it has checked that their files have not changed."""

    def __init__(self, layout: Layout, fingerprints: Fingerprints, batches_per_chunk: int) -> None:
        self._layout, self._fingerprints, self._batches_per_chunk = layout, fingerprints, batches_per_chunk
        self._checked_remote_files: set[int] = set()

    def encode(self, window: Window) -> dict[str, np.ndarray]:
        blocks = list(self._layout.stored_blocks(window.blocks))
        self._check_files({block.file for block in blocks})
        heads: list[StoredBlock] = []  # The first block of each span.
        counts: list[int] = []
        positions, position, follows = {}, 0, None
        for number in np.argsort(window.blocks).tolist():
            block, count = blocks[number], blocks[number].stop - blocks[number].first
            if follows != (block.file, block.offset):
                heads.append(block)
                counts.append(0)
            positions[number] = np.arange(position, position + count)[block.kept]
            counts[-1] += count
            position, follows = position + count, (block.file, block.offset + block.size)
        indexes = [self._layout.indexes[head.file] for head in heads]
        expected = [self._fingerprints.of_span(h.file, h.first, count) for h, count in zip(heads, counts, strict=True)]
        fields = {
            "span_path": [index.path.encode(errors="surrogateescape") for index in indexes],
            "span_compression": [index.compression.encode() for index in indexes],
            "span_offset": [head.offset for head in heads],
            "span_records": counts,
            "span_fingerprint": [fingerprint for fingerprint, _ in expected],
            "span_hashed": [hashed for _, hashed in expected],
            "order": np.concatenate([positions[number] for number in range(len(blocks))])[window.order],
            "chunk_starts": window.chunk_starts(self._batches_per_chunk),
            "first_step": window.first_step,
            **window.arrangement._asdict(),
        }
        return {name: np.array(fields[name], spec.dtype.as_numpy_dtype) for name, spec in WINDOW_SPEC.items()}

    def _check_files(self, files: set[int]) -> None:
        """A stamp costs a remote file a request, so there it is looked at only once a pass."""
        self._fingerprints.check_files(files - self._checked_remote_files)
        self._checked_remote_files |= {file for file in files if not storage.is_local(self._layout.indexes[file].path)}


def load_window(window: dict[str, tf.Tensor], cycle_length: int) -> tf.data.Dataset:
    """One element: the records of the window's spans, its order and its chunk starts."""
    spans = tuple(window[f"span_{field}"] for field in ("path", "compression", "offset", "records"))
    read = ops.parallel_interleave(
        tf.data.Dataset.from_tensor_slices(spans),
        _read_span,
        cycle_length,
        prefetch_input_elements=0,
        deterministic=True,
    )
    joined = read.ragged_batch(tf.size(window["span_offset"], tf.int64))
    return stages.apply(joined, lambda records: (_checked(window, records), window["order"], window["chunk_starts"]))


def cut_into_chunks(loaded: tf.data.Dataset) -> tf.data.Dataset:
    """From what `load_window` gives to vectors of records."""

    def chunks(records: tf.Tensor, order: tf.Tensor, starts: tf.Tensor) -> tf.data.Dataset:
        bounds = tf.data.Dataset.from_tensor_slices((starts[:-1], starts[1:]))
        return stages.apply(bounds, lambda begin, end: tf.gather(records, order[begin:end]))

    return stages.flat_map(loaded, chunks)


def _read_span(path: tf.Tensor, compression: tf.Tensor, offset: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
    """One element: the span's records, or too few of them if they cannot be read, which `_checked` then reports."""
    whole = stages.records_from(path, compression, offset).take(count).batch(count)
    # TensorFlow's error for a damaged record names no file, so it is only logged. The range allows one attempt:
    # `ignore_errors` alone would try for ever to open a missing file.
    attempt = tf.data.Dataset.zip(tf.data.Dataset.range(1), whole).ignore_errors(log_warning=True)
    # This yields nothing. If the file cannot even be opened, it raises that error, which does name the file.
    opening = tf.data.FixedLengthRecordDataset(path, 1).take(1).skip(1).batch(1)
    nothing = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string))
    return stages.apply(attempt, lambda _, records: records).concatenate(opening).concatenate(nothing).take(1)


def _require_of_each_span(is_right: tf.Tensor, window: dict[str, tf.Tensor], problem: str) -> Any:
    wrong = tf.argmin(tf.cast(is_right, tf.int32))
    place = (window["span_path"][wrong], ", from byte ", tf.strings.as_string(window["span_offset"][wrong]))
    advice = "Check the copy that is read with `keras-dsops verify`, and restore it or build the dataset again."
    return require(is_right, *place, f", {problem} {advice}")


def _checked(window: dict[str, tf.Tensor], spans: tf.RaggedTensor) -> tf.Tensor:
    """The records that `_read_span` gave, which must be those that were indexed."""
    too_few = (
        "gave fewer records than its index has. It is damaged, has changed, or is several zlib streams end to end."
    )
    with _require_of_each_span(spans.row_lengths() == window["span_records"], window, too_few):
        is_same = of_spans(spans, window["span_hashed"]) == window["span_fingerprint"]
    with _require_of_each_span(is_same, window, "has other records than those that were indexed."):
        return tf.identity(spans.values)
