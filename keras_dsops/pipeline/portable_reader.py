"""Reads a window with TensorFlow's ops alone, so that a process without this package can run it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops import ops
from keras_dsops.ops import stages
from keras_dsops.ops.common import require
from keras_dsops.ops.rows import in_slices
from keras_dsops.pipeline import fingerprints
from keras_dsops.pipeline.graph_hashing import random_bits
from keras_dsops.pipeline.layout import Layout, Piece
from keras_dsops.plan import hashing
from keras_dsops.plan.epoch import Plan, Window
from keras_dsops.records import storage

_INTS, _STRINGS = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.string)
_SCALAR = tf.TensorSpec([], tf.int64)

# A span is a stretch of a file that is read in one go. `unused` has a bit for each record of the spans, up to the
# last that is set. `span_fingerprint` covers the bytes of the span's first `span_hashed` records.
UNIT_SPEC = {
    "span_path": _STRINGS,
    "span_compression": _STRINGS,
    "span_offset": _INTS,
    "span_records": _INTS,
    "span_fingerprint": _INTS,
    "span_hashed": _INTS,
    "unused": tf.TensorSpec([], tf.string),
    "piece_start": _INTS,
    "piece_records": _INTS,
    "key": _SCALAR,
    "origin": _SCALAR,
    "lane_bounds": _INTS,
    "base": _INTS,
    "stride": _INTS,
    "full_steps": _SCALAR,
    "tail": _INTS,
    "first_step": _SCALAR,
}
_UNSHUFFLED = -1


def describe_unit(layout: Layout, window: Window) -> dict[str, np.ndarray]:
    """All that a reader needs to know of a window, as `UNIT_SPEC`."""
    pieces = list(layout.pieces(window))
    _check_files(layout, window, {piece.file for piece in pieces})
    spans: list[tuple[Piece, list[np.ndarray]]] = []
    piece_start, position, follows = np.zeros(len(pieces), np.int64), 0, None
    for number in sorted(range(len(pieces)), key=lambda number: (pieces[number].file, pieces[number].offset)):
        piece = pieces[number]
        if follows != (piece.file, piece.offset):
            spans.append((piece, []))
        unused = np.ones(piece.stop - piece.first, bool)
        unused[piece.rows] = False
        spans[-1][1].append(unused)
        piece_start[number] = position
        position, follows = position + len(unused) - unused.sum(), (piece.file, piece.offset + piece.size)
    heads, masks = [head for head, _ in spans], [np.concatenate(parts) for _, parts in spans]
    expected = [
        layout.fingerprints.of_span(head.file, head.first, len(mask)) for head, mask in zip(heads, masks, strict=True)
    ]
    unit = {
        "span_path": [layout.indexes[head.file].path.encode(errors="surrogateescape") for head in heads],
        "span_compression": [layout.indexes[head.file].compression.encode() for head in heads],
        "span_offset": [head.offset for head in heads],
        "span_records": [len(mask) for mask in masks],
        "span_fingerprint": [fingerprint for fingerprint, _ in expected],
        "span_hashed": [hashed for _, hashed in expected],
        "unused": np.packbits(np.concatenate(masks), bitorder="little").tobytes().rstrip(b"\0"),
        "piece_start": piece_start,
        "piece_records": window.stops - window.starts,
        "key": _UNSHUFFLED if window.key is None else window.key,
    }
    fields = vars(window) | unit
    return {name: np.array(fields[name], spec.dtype.as_numpy_dtype) for name, spec in UNIT_SPEC.items()}


def _check_files(layout: Layout, window: Window, files: set[int]) -> None:
    """A stamp costs a remote file a request, so after the first time it is looked at only once an epoch."""
    known = layout.fingerprints
    due = {file for file in files if storage.is_local(layout.indexes[file].path) or not known.is_checked(file)}
    known.check_files(due | window.finished_files)


def read_chunks(
    layout: Layout, plan: Plan, key: tf.Tensor | None, start: tf.Tensor, rows: int, cycle_length: int
) -> tf.data.Dataset:
    def units(start: int, key: int | None = None) -> Iterator[dict[str, np.ndarray]]:
        for window in plan.windows(key, start):
            yield describe_unit(layout, window)

    arguments = (start,) if key is None else (start, key)
    described = stages.from_python(units, arguments, UNIT_SPEC)
    windows = stages.flat_map(described, lambda unit: load_unit(unit, cycle_length)).prefetch(1)
    return cut(windows, rows)


def load_unit(unit: dict[str, tf.Tensor], cycle_length: int) -> tf.data.Dataset:
    """One element: the unit's records, and the order to deliver them in."""
    spans = tuple(unit[f"span_{field}"] for field in ("path", "compression", "offset", "records"))
    read = ops.parallel_interleave(
        tf.data.Dataset.from_tensor_slices(spans),
        _read_span,
        cycle_length,
        prefetch_input_elements=0,
        deterministic=True,
    )
    joined = read.ragged_batch(tf.size(unit["span_offset"], tf.int64))
    return stages.apply(joined, lambda records: (records.values, tf.gather(_used(unit, records), _order(unit))))


def cut(loaded: tf.data.Dataset, rows: int) -> tf.data.Dataset:
    """From what `load_unit` gives to vectors of up to `rows` records."""

    def chunks(records: tf.Tensor, order: tf.Tensor) -> tf.data.Dataset:
        return stages.apply(in_slices(order, rows), lambda chosen: tf.gather(records, chosen))

    return stages.flat_map(loaded, chunks)


def _read_span(path: tf.Tensor, compression: tf.Tensor, offset: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
    """One element: the span's records, or too few of them if they cannot be read, which `_used` then reports."""
    whole = stages.records_from(path, compression, offset).take(count).batch(count)
    # TensorFlow's error for a damaged record names no file, so it is only logged. The range allows one attempt:
    # `ignore_errors` alone would try for ever to open a missing file.
    attempt = tf.data.Dataset.zip(tf.data.Dataset.range(1), whole).ignore_errors(log_warning=True)
    # This yields nothing. If the file cannot even be opened, it raises that error, which does name the file.
    opening = tf.data.FixedLengthRecordDataset(path, 1).take(1).skip(1).batch(1)
    nothing = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string))
    return stages.apply(attempt, lambda _, records: records).concatenate(opening).concatenate(nothing).take(1)


def _require_of_each_span(is_right: tf.Tensor, unit: dict[str, tf.Tensor], problem: str) -> Any:
    wrong = tf.argmin(tf.cast(is_right, tf.int32))
    place = (unit["span_path"][wrong], ", from byte ", tf.strings.as_string(unit["span_offset"][wrong]))
    advice = "Check the copy that is read with `keras-dsops verify`, and restore it or build the dataset again."
    return require(is_right, *place, f", {problem} {advice}")


def _used(unit: dict[str, tf.Tensor], spans: tf.RaggedTensor) -> tf.Tensor:
    """Where the unit's own records lie among all that `_read_span` gave, which must be those that were indexed."""
    too_few = (
        "gave fewer records than its index has. It is damaged, has changed, or is several zlib streams end to end."
    )
    with _require_of_each_span(spans.row_lengths() == unit["span_records"], unit, too_few):
        is_same = fingerprints.of_spans(spans, unit["span_hashed"]) == unit["span_fingerprint"]
    with _require_of_each_span(is_same, unit, "has other records than those that were indexed."):
        rows = tf.range(total := tf.reduce_sum(unit["span_records"]))
    bits = tf.concat([tf.io.decode_raw(unit["unused"], tf.uint8), tf.zeros([total // 8 + 1], tf.uint8)], 0)
    is_unused = tf.bitwise.right_shift(tf.gather(bits, rows // 8), tf.cast(rows % 8, tf.uint8)) % 2
    return tf.reshape(tf.where(is_unused == 0), [-1])


def _order(unit: dict[str, tf.Tensor]) -> tf.Tensor:
    """The graph form of `Window.order`."""
    sources = tf.ragged.range(unit["piece_start"], unit["piece_start"] + unit["piece_records"]).values
    positions = tf.range(tf.size(sources, tf.int64))
    bounds = unit["lane_bounds"]
    lanes = tf.searchsorted(bounds, positions, side="right", out_type=tf.int64) - 1
    bits = random_bits(unit["key"], positions + unit["origin"])
    bits = tf.bitwise.bitwise_and(bits, hashing.RANDOM_MASK) * tf.cast(unit["key"] != _UNSHUFFLED, tf.int64)
    words = tf.sort(lanes * 2**hashing.LANE_SHIFT + bits + positions)
    shuffled = tf.gather(sources, words % 2**hashing.POSITION_BITS)
    rows = unit["base"] + tf.range(unit["full_steps"])[:, None] * unit["stride"]
    return tf.gather(shuffled, tf.concat([tf.reshape(rows, [-1]), unit["tail"]], 0))
