"""The stages of a pass that come after reading: decode, pad, pick roles, cut into batches, transform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops import ops
from keras_dsops.loader.selectors import Selectors
from keras_dsops.ops import stages
from keras_dsops.ops.rows import row_count, rows_of
from keras_dsops.options import Tuning, parallel_calls
from keras_dsops.plan.packing import Packing
from keras_dsops.plan.window import Arranger, Share
from keras_dsops.tfdata.arranged import ArrangedChunk, arranged_chunks
from keras_dsops.tfdata.augment import Augment
from keras_dsops.tfdata.chunking import Chunking
from keras_dsops.tfdata.chunks import Chunks, PassStart
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.elements import check_integers, wraps_integers
from keras_dsops.tfdata.transform import Transform
from keras_dsops.tfdata.weights import zero_weights


@dataclasses.dataclass(frozen=True, eq=False)
class Assembly:
    """A pass is `finished(transformed(augmented(batches(chunks))))`. A service runs the inner ones on its workers.

    Attributes:
        remainder: What becomes of the short last batch.
        feeds_model: Whether the batches must suit Keras's backend.
        drops_fillers: Whether the rows that `remainder="pad"` adds are taken out again at the end.
        draws_by_step: Whether images draw anew for each step, as they must if an epoch repeats them.
        arranger: The plan's, if it has one.
    """

    parser: Parser
    selectors: Selectors
    augment: Augment | None
    transform: Transform | None
    remainder: str
    chunking: Chunking
    tuning: Tuning
    feeds_model: bool
    drops_padding_rows: bool
    draws_by_step: bool
    arranger: Arranger | None

    def batches(self, chunks: Chunks, start: PassStart, arrangements: tf.data.Dataset | None = None) -> tf.data.Dataset:
        """With an `arranger`, `arrangements` has that of each window."""
        chunks = self._drawn(chunks, start)
        if arrangements is not None:
            arranged = chunks.beside(arranged_chunks(arrangements, self.chunking.batches))
            batches = stages.flat_map(arranged.map(lambda pair: pair, self.parser, self.tuning), self._arranged_batches)
        elif self.chunking.is_finished_whole:
            batches = self.chunking.cut(chunks.map(self._element, self.parser, self.tuning))
        else:
            batches = stages.flat_map(chunks.map(lambda columns: columns, self.parser, self.tuning), self._batches_of)
        size = None if self.remainder == "keep" or not self.chunking.is_cut else self.chunking.batch_rows
        return stages.with_spec(batches, _with_batch_size(batches.element_spec, size))

    def augmented(self, batches: tf.data.Dataset, start: PassStart, share: Share) -> tf.data.Dataset:
        if self.augment is None:
            return batches
        return self.augment.over(
            batches, start.step_seeds(share), parallel_calls(self.tuning), self.tuning.deterministic
        )

    def transformed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        if self.transform is None:
            return batches
        return self.transform.over(batches, parallel_calls(self.tuning), self.tuning.deterministic)

    def finished(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        if self.drops_padding_rows:  # Only now, because `transform` may rely on a static batch size.
            batches = stages.apply(batches, lambda x, y, w, real: rows_of((x, y, w), 0, tf.math.count_nonzero(real)))
        if self.feeds_model and wraps_integers(batches.element_spec):
            batches = stages.apply(batches, check_integers)
        return self.with_thread_limit(batches)

    def with_thread_limit(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        threads = self.tuning.intra_op_parallelism
        return batches if threads is None else ops.max_intra_op_parallelism(batches, threads)

    def _drawn(self, chunks: Chunks, start: PassStart) -> Chunks:
        if not self.draws_by_step:
            return chunks.then(lambda columns: self.parser.drawn(columns, start.epoch_seed))
        numbered = chunks.beside(start.steps())  # A chunk is then one batch.
        return numbered.then(lambda pair: self.parser.drawn(pair[0], start.epoch_seed + pair[1]))

    def _batches_of(self, columns: Columns) -> tf.data.Dataset:
        size = self.chunking.batch_rows
        firsts = tf.data.Dataset.range(0, row_count(columns), size)
        return stages.apply(firsts, lambda first: self._element(rows_of(columns, first, first + size)))

    def _arranged_batches(self, columns: Columns, chunk: ArrangedChunk) -> tf.data.Dataset:
        def element(batch: tf.Tensor) -> Any:
            if isinstance(self.arranger, Packing):
                return self._element(chunk.packed(columns, batch, self.arranger, self.parser), lambda rows: rows)
            own, widths = chunk.bucket(columns, batch, self.arranger)
            return self._element(own, functools.partial(self.parser.finish, widths=widths))

        return stages.apply(tf.data.Dataset.range(chunk.first, chunk.stop), element)

    def _element(self, columns: Columns, finish: Callable[[Columns], dict[str, Any]] | None = None) -> Any:
        finish = finish or self.parser.finish
        if self.remainder != "pad":
            parts = self.selectors.assemble(finish(columns))
            return parts if len(parts) > 1 else parts[0]
        # Copies of real rows are valid for any lookup downstream, which zeros might not be.
        count = row_count(columns)
        rows = tf.range(count + -count % (self.chunking.batch_rows if self.chunking.is_cut else 1))
        padded = tf.nest.map_structure(lambda column: tf.gather(column, rows % count), columns)
        x, y, *weight = self.selectors.assemble(finish(padded))
        element = x, y, zero_weights(y, weight[0] if weight else None, rows < count)
        return (*element, rows < count) if self.drops_padding_rows else element


def _with_batch_size(element_spec: Any, size: int | None) -> Any:
    def resized(spec: Any) -> Any:
        return tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec

    return tf.nest.map_structure(resized, element_spec)
