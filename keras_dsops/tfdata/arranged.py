"""Makes the batches of `Bucket` and `Pack` from the columns of a chunk, as a plan's `Arrangement` says."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_dsops.ops import stages
from keras_dsops.ops.common import require
from keras_dsops.ops.rows import rows_of
from keras_dsops.plan.bucketing import Bucketing
from keras_dsops.plan.packing import Packing
from keras_dsops.plan.window import NO_ARRANGEMENT, Arrangement, Arranger
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.decoding.shaping import as_ragged
from keras_dsops.tfdata.packed_rows import BatchPieces, packed

ARRANGEMENT_SPEC = Arrangement(*(tf.TensorSpec([None, *table.shape[1:]], table.dtype) for table in NO_ARRANGEMENT))


class ArrangedChunk(NamedTuple):
    """Batches `first` to `stop - 1` of a window."""

    window: Arrangement
    first: tf.Tensor
    stop: tf.Tensor

    def bucket(self, columns: Columns, batch: tf.Tensor, plan: Any) -> tuple[Columns, dict[str, tf.Tensor]]:
        """The columns of one batch, and the widths of its lists."""
        (begin, _, width), (end, _, _) = self._bounds(batch)
        origin = self.window.batches[self.first, 0]
        return rows_of(columns, begin - origin, end - origin), _widths(plan, width)

    def packed(self, columns: Columns, batch: tf.Tensor, plan: Packing, parser: Parser) -> dict[str, Any]:
        """The finished features of one batch."""
        (_, first_row, _), (_, stop_row, _) = self._bounds(batch)
        starts = tf.cast(self.window.row_starts[first_row : stop_row + 1], tf.int64)
        entries, *rest = tf.unstack(tf.cast(self.window.pieces[starts[0] : starts[-1]], tf.int64), axis=1)
        pieces = BatchPieces(starts - starts[0], entries - tf.cast(self.window.batches[self.first, 0], tf.int64), *rest)
        return packed(parser.features, columns, plan.limits, pieces, plan.width)

    def _bounds(self, batch: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        fields = tf.unstack(tf.reshape(self.window.batches[batch : batch + 2], [6]))
        return fields[:3], fields[3:]


def arranged_chunks(arrangements: tf.data.Dataset, batches_per_chunk: int) -> tf.data.Dataset:
    """An `ArrangedChunk` for each chunk that a source cuts from these windows."""

    def chunks(window: Arrangement) -> tf.data.Dataset:
        count = tf.shape(window.batches, tf.int64)[0] - 1
        firsts = tf.data.Dataset.range(0, count, batches_per_chunk)
        return stages.apply(
            firsts, lambda first: ArrangedChunk(window, first, tf.minimum(first + batches_per_chunk, count))
        )

    return stages.flat_map(arrangements, chunks)


def one_record_a_row(parser: Parser, arranger: Arranger, columns: Columns) -> dict[str, Any]:
    """Finishes the records of a request as a model that was trained on this plan takes them."""
    lengths = {name: as_ragged(columns[name]).row_lengths() for name in arranger.limits if name in columns}
    kept = [tf.minimum(own, arranger.limits[name] or own) for name, own in lengths.items()]
    longest = tf.reduce_max(tf.concat([[0], *kept], 0))
    if isinstance(arranger, Packing):
        (name, first), *others = lengths.items()
        with require([first == own for _, own in others], f"The lists {list(lengths)} of a record must be as long."):
            longest = tf.identity(longest)
        problem = f" values, but the model takes rows of {arranger.width}. Send a shorter one."
        with require(longest <= arranger.width, f"A list of feature {name!r} has ", tf.as_string(longest), problem):
            pieces = BatchPieces.one_to_a_row(tf.identity(kept[0]))
        return packed(parser.features, columns, lengths, pieces, arranger.width)
    if not isinstance(arranger, Bucketing):
        raise TypeError(f"Unknown arranger: {type(arranger).__name__}")
    widths = tf.constant(arranger.widths, tf.int64)
    least = tf.reduce_min(tf.where(widths >= longest, widths, tf.maximum(widths[-1], longest)))
    return parser.finish(columns, _widths(arranger, least))


def _widths(plan: Arranger, width: tf.Tensor) -> dict[str, tf.Tensor]:
    width = tf.cast(width, tf.int64)
    return {name: width if limit is None else tf.minimum(width, limit) for name, limit in plan.limits.items()}
