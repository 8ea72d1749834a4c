"""Reads a window with TensorFlow's ops alone, so that a process without this package can run it."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_dsops import ops
from keras_dsops.ops import stages
from keras_dsops.ops.common import require
from keras_dsops.ops.rows import in_slices
from keras_dsops.pipeline.layout import Layout
from keras_dsops.plan import hashing
from keras_dsops.plan.epoch import Plan, Window

_INTS, _STRINGS = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.string)
_SCALAR = tf.TensorSpec([], tf.int64)

# A span is a stretch of a file that is read in one go. `unused` has a bit for each record of the spans, up to the
# last that is set.
UNIT_SPEC = {
    "span_path": _STRINGS,
    "span_compression": _STRINGS,
    "span_offset": _INTS,
    "span_records": _INTS,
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
    spans: list[tuple[int, int, list[np.ndarray]]] = []
    piece_start, position, follows = np.zeros(len(pieces), np.int64), 0, None
    for number in sorted(range(len(pieces)), key=lambda number: (pieces[number].file, pieces[number].offset)):
        piece = pieces[number]
        if follows != (piece.file, piece.offset):
            spans.append((piece.file, piece.offset, []))
        unused = np.ones(piece.stop - piece.first, bool)
        unused[piece.rows] = False
        spans[-1][2].append(unused)
        piece_start[number] = position
        position, follows = position + len(unused) - unused.sum(), (piece.file, piece.offset + piece.size)
    masks = [np.concatenate(parts) for _, _, parts in spans]
    unit = {
        "span_path": [layout.indexes[file].path.encode(errors="surrogateescape") for file, _, _ in spans],
        "span_compression": [layout.indexes[file].compression.encode() for file, _, _ in spans],
        "span_offset": [offset for _, offset, _ in spans],
        "span_records": [len(mask) for mask in masks],
        "unused": np.packbits(np.concatenate(masks), bitorder="little").tobytes().rstrip(b"\0"),
        "piece_start": piece_start,
        "piece_records": window.stops - window.starts,
        "key": _UNSHUFFLED if window.key is None else window.key,
    }
    fields = vars(window) | unit
    return {name: np.array(fields[name], spec.dtype.as_numpy_dtype) for name, spec in UNIT_SPEC.items()}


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
    """Its records and an end mark. An offset past the end yields nothing; with the mark there is always a batch."""
    records = stages.records_from(path, compression, offset).take(count)
    return records.concatenate(tf.data.Dataset.from_tensors(b"")).batch(count + 1)


def _used(unit: dict[str, tf.Tensor], spans: tf.RaggedTensor) -> tf.Tensor:
    """Where the unit's own records lie among all that `_read_span` gave."""
    counts = unit["span_records"]
    is_whole = spans.row_lengths() > counts
    problem = " gave fewer records than its index has. It has changed, or is several zlib streams end to end."
    with require(is_whole, unit["span_path"][tf.argmin(tf.cast(is_whole, tf.int32))], problem):
        rows = tf.range(total := tf.reduce_sum(counts))
    bits = tf.concat([tf.io.decode_raw(unit["unused"], tf.uint8), tf.zeros([total // 8 + 1], tf.uint8)], 0)
    is_unused = tf.bitwise.right_shift(tf.gather(bits, rows // 8), tf.cast(rows % 8, tf.uint8)) % 2
    used = tf.reshape(tf.where(is_unused == 0), [-1])
    return used + tf.searchsorted(tf.cumsum(counts), used, side="right", out_type=tf.int64)


def _order(unit: dict[str, tf.Tensor]) -> tf.Tensor:
    """The graph form of `Window.order`."""
    sources = tf.ragged.range(unit["piece_start"], unit["piece_start"] + unit["piece_records"]).values
    positions = tf.range(tf.size(sources, tf.int64))
    bounds = unit["lane_bounds"]
    lanes = tf.searchsorted(bounds, positions, side="right", out_type=tf.int64) - 1
    bits = tf.bitcast(_random_bits(unit["key"], positions + unit["origin"]), tf.int64)
    bits = tf.bitwise.bitwise_and(bits, hashing.RANDOM_MASK) * tf.cast(unit["key"] != _UNSHUFFLED, tf.int64)
    words = tf.sort(lanes * 2**hashing.LANE_SHIFT + bits + positions)
    shuffled = tf.gather(sources, words % 2**hashing.POSITION_BITS)
    rows = unit["base"] + tf.range(unit["full_steps"])[:, None] * unit["stride"]
    return tf.gather(shuffled, tf.concat([tf.reshape(rows, [-1]), unit["tail"]], 0))


def _random_bits(key: tf.Tensor, counters: tf.Tensor) -> tf.Tensor:
    def word(value: int) -> tf.Tensor:
        return tf.constant(np.uint64(value))

    words = tf.bitcast(counters, tf.uint64) * word(hashing.STEP) + tf.bitcast(key, tf.uint64)
    for shift, factor in hashing.ROUNDS:
        words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, word(shift))) * word(factor)
    return words
