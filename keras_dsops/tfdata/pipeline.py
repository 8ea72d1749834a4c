"""The graph of one pass: fetch and parse chunks, decode them, cut them into batches, and transform those."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
import tensorflow as tf

from keras_dsops import ops
from keras_dsops.datasets.intake import wraps_integers
from keras_dsops.datasets.problems import CHANGED_ROWS, no_label_message
from keras_dsops.datasets.views import change_for
from keras_dsops.images.geometry import DRAWS
from keras_dsops.loader.cached_columns import for_filling
from keras_dsops.loader.chunks import Chunking
from keras_dsops.loader.description import FilesDescription
from keras_dsops.loader.report import changes_in
from keras_dsops.loader.row_plans import RowPlan, row_plans
from keras_dsops.ops import stages
from keras_dsops.ops.lineage import Passage
from keras_dsops.ops.rows import in_slices, row_count, rows_of
from keras_dsops.options import parallel_calls
from keras_dsops.plan.window import Arrangement, Epoch
from keras_dsops.structures import flatten
from keras_dsops.tfdata.arranged import ARRANGEMENT_SPEC, ArrangedChunk, arranged_chunks, widths_in_bucket
from keras_dsops.tfdata.cached import Cache, CachedSource
from keras_dsops.tfdata.decoding.parser import Columns, Parser, finish
from keras_dsops.tfdata.elements import assemble, check_integers, with_batch_size, zero_weights
from keras_dsops.tfdata.passes import PassStart
from keras_dsops.tfdata.placement import on_host
from keras_dsops.tfdata.portable import PortableSource
from keras_dsops.tfdata.sources import ChunkSource, CompiledSource, numeric_keys
from keras_dsops.tfdata.stretches import StretchSource
from keras_dsops.tfdata.transform import Augment, Traces, Transform, augment_function

_INTS = tf.TensorSpec([None], tf.int64)
# What `row_plans` yields.
ROW_PLANS_SPEC = (_INTS, RowPlan(tf.TensorSpec([None, None, DRAWS]), *[_INTS] * (len(RowPlan._fields) - 1)))

_LARGE_TENSOR_BYTES = 2**16


class Pipeline:
    """The stages that turn a description into batches. It owns all that their Python functions use.

    `kin` is a pipeline of the same call, whose cache and traced functions it takes where they fit.
    """

    def __init__(self, description: FilesDescription, kin: "Pipeline | None" = None) -> None:
        self.description, arguments = description, description.arguments
        is_cached = arguments.cache is not False
        self.parser = parser = Parser(description.schema, arguments.is_training, description.never_empty, is_cached)
        self._traces: Traces = kin._traces if kin else {}
        self.augment, self.transform = _augment_and_transform(description, self._traces)
        cache = kin.cache if kin and kin.cache and kin.cache.fits(description) else None
        if is_cached and cache is None:
            with on_host():
                cache = Cache(description, _source_of_files(for_filling(description), parser))
        self.cache: Cache | None = cache
        self.source = CachedSource(description, parser, cache) if cache else _source_of_files(description, parser)
        self._columns = (
            self.source if cache or not description.plan.sliding else StretchSource(cast(ChunkSource, self.source))
        )
        self.chunking, self._calls = self.source.chunking, parallel_calls(description.tuning)

    @property
    def members(self) -> Sequence["Pipeline"]:
        """Those that read files for it, as in `Description`."""
        return [self]

    sources = members

    def like(self, description: FilesDescription) -> Self:
        """The pipeline of the same call in other batches, such as one worker's share."""
        return type(self)(description, self)

    def change_for(self, purpose: str) -> str | None:
        return change_for(self.description, purpose, bool(self.transform and self.transform.follows_training))

    @property
    def has_random_transform(self) -> bool:
        return bool(self.transform and self.transform.is_random)

    def report(self) -> dict[str, str]:
        return changes_in(self.description, self.cache.size if self.cache else 0)

    @property
    def has_state(self) -> bool:
        """Whether a user's function may depend on the batches before. Tracing shows that."""
        functions: list[Any] = [self.description.record_transform, self.augment, self.transform]
        return any(each and each.has_state for each in functions)

    @property
    def passages(self) -> list[Passage]:
        """Through `label_transform` and `transform`."""
        return [each.passage for each in (self.augment and self.augment.first, self.transform) if each]

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        arrangements = plans = None
        if self.description.plan.arranger:
            arrangements = start.from_python(self._arrangements, ARRANGEMENT_SPEC).prefetch(1)
        if self.description.has_row_plans:
            plans = start.from_python(self._row_plans, ROW_PLANS_SPEC).prefetch(1)
        batches = self.batches(self.source.chunks(start), arrangements, plans)
        return self.finished(self.transformed(self.augmented(batches, start)), start).prefetch(
            self.chunking.elements_ahead
        )

    def _arrangements(self, epoch: Epoch, first_step: int) -> Iterator[Arrangement]:
        """A plan gives the same windows each time, so a source need not pass these on with its chunks."""
        return (window.arrangement for window in self.description.windows(epoch, first_step))

    def _row_plans(self, epoch: Epoch, first_step: int) -> Iterator[tuple[np.ndarray, RowPlan]]:
        return row_plans(self.description, epoch, first_step, self.chunking.batches)

    def batches(self, chunks: tf.data.Dataset, arrangements: Any, plans: tf.data.Dataset | None) -> Any:
        """`plans` has the `row_plans` of each window, and for `Bucket` and `Pack`, `arrangements` has its own."""
        chunking = self.chunking
        beside = {} if arrangements is None else {"arranged": arranged_chunks(arrangements, chunking.batches)}
        parts = self._columns.parts(chunks, plans, beside)
        if arrangements is not None:
            pairs = self._decoded(parts, lambda columns, own: (columns, own["arranged"]))
            batches = stages.flat_map(pairs, self._arranged_batches)
        elif chunking.is_finished_whole:
            batches = cut_into_batches(self._decoded(parts, lambda columns, _: self._element(columns)), chunking)
        else:
            batches = stages.flat_map(self._decoded(parts, lambda columns, _: columns), self._batches_of)
        has_one_size = self.description.batch_spec.remainder != "keep" and chunking.is_cut
        size = chunking.batch_rows if has_one_size else None
        return stages.with_spec(batches, with_batch_size(batches.element_spec, size))

    def _decoded(self, parts: tf.data.Dataset, then: Callable[[Columns, dict[str, Any]], Any]) -> tf.data.Dataset:
        """Gives `then` the columns that each chunk's batches are made of, and its other parts."""
        description, transform = self.description, cast(Any, self.description.record_transform)

        def drawn(columns: Columns, own: dict[str, Any]) -> Columns:
            draws = own["rows"].draws if "rows" in own else None
            return self.parser.drawn(columns, draws, transform.late_leaders if transform else ())

        def transformed(own: dict[str, Any]) -> Any:
            return then(transform(description, own["chunk"], own["rows"]), own)

        def explain(own: dict[str, Any]) -> tf.Tensor:
            return transform.explain(description, own["chunk"], own["rows"])

        if transform is None:
            return self._columns.decoded(parts, lambda columns, own: then(drawn(columns, own), own))
        parts = self._columns.decoded(parts, lambda columns, own: own | {"chunk": drawn(columns, own)})
        if description.arguments.service:
            return stages.apply(parts, transformed, self._calls, one_thread=False)
        return stages.apply_or_explain(parts, transformed, explain, self._calls, True, one_thread=False)

    def augmented(self, batches: tf.data.Dataset, start: PassStart) -> tf.data.Dataset:
        if self.augment is None:
            return batches
        seeds = start.step_seeds(self.description.share)
        return self.augment.over(batches, seeds, self._calls, self.description.tuning.deterministic)

    def transformed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        if self.transform is None:
            return batches
        return self.transform.over(batches, self._calls, self.description.tuning.deterministic)

    def finished(self, batches: tf.data.Dataset, start: PassStart) -> tf.data.Dataset:
        if self.description.drops_padding_rows:  # Only now, because `transform` may rely on a static batch size.
            batches = stages.apply(batches, _real_rows)
        is_wide = any(spec.dtype in (tf.int64, tf.uint64) for spec in flatten(batches.element_spec))
        if is_wide and wraps_integers():
            batches = stages.apply(batches, functools.partial(check_integers, start.is_for_keras))
        return self.with_thread_limit(batches)

    def with_thread_limit(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        threads = self.description.tuning.intra_op_parallelism
        return batches if threads is None else ops.max_intra_op_parallelism(batches, threads)

    def _batches_of(self, columns: Columns) -> tf.data.Dataset:
        size = self.chunking.batch_rows
        firsts = tf.data.Dataset.range(0, row_count(columns), size)
        return stages.apply(firsts, lambda first: self._element(rows_of(columns, first, first + size)))

    def _arranged_batches(self, columns: Columns, chunk: ArrangedChunk) -> tf.data.Dataset:
        description = self.description

        def element(batch: tf.Tensor) -> Any:
            if description.packs_records:
                return self._element(chunk.packed(columns, batch, description), is_finished=True)
            own, width = chunk.bucket(columns, batch)
            return self._element(own, widths_in_bucket(description, own, width))

        return stages.apply(tf.data.Dataset.range(chunk.first, chunk.stop), element)

    def _element(self, columns: Columns, widths: dict[str, tf.Tensor] | None = None, is_finished: bool = False) -> Any:
        def finished(rows: Columns) -> dict[str, Any]:
            return rows if is_finished else finish(self.description.delivered, rows, widths)

        if self.description.checks_labels:
            columns = columns | {
                name: _labelled(name, columns[name])
                for name in self.description.labels_that_may_lack
                if name in columns
            }
        if self.description.batch_spec.remainder != "pad":
            parts = assemble(self.description.selectors, finished(columns))
            return parts if len(parts) > 1 else parts[0]
        # Copies of real rows are valid for any lookup downstream, which zeros might not be.
        count, size = row_count(columns), self.chunking.batch_rows if self.chunking.is_cut else 1
        rows, last = tf.range(count + -count % size), (count - 1) // size * size  # Where the last batch starts.
        copied = tf.minimum(rows, last + (rows - last) % (count - last))
        padded = tf.nest.map_structure(lambda column: tf.gather(column, copied), columns)
        x, y, *weight = assemble(self.description.selectors, finished(padded))
        element = x, y, zero_weights(y, weight[0] if weight else None, rows < count)
        return (*element, rows < count) if self.description.drops_padding_rows else element


def _labelled(name: str, classes: tf.Tensor) -> tf.Tensor:
    with stages.require(classes != -1, no_label_message(name)):
        return tf.identity(classes)


def _real_rows(x: Any, y: Any, weight: Any, is_real: tf.Tensor) -> Any:
    counts = [row_count(part) for part in (x, y, is_real)]
    if len({part.shape[0] for part in tf.nest.flatten([x, y, is_real])} - {None}) > 1:
        raise ValueError(CHANGED_ROWS)
    with stages.require(tf.stack(counts) == counts[-1], CHANGED_ROWS):
        return rows_of((x, y, weight), 0, tf.math.count_nonzero(is_real))


def cut_into_batches(chunks: tf.data.Dataset, chunking: Chunking) -> tf.data.Dataset:
    """`rebatch` copies, but costs less for each tensor than slices do."""
    rows = chunking.batch_rows
    if chunking.elements == 1:
        return chunks
    if chunking.batch_bytes < _LARGE_TENSOR_BYTES * len(tf.nest.flatten(chunks.element_spec)):
        return chunks.rebatch(rows)
    return stages.flat_map(chunks, lambda *parts: in_slices(parts if len(parts) > 1 else parts[0], rows))


def _source_of_files(description: FilesDescription, parser: Parser) -> ChunkSource:
    if description.arguments.reads_with_tensorflow:
        return PortableSource(description, parser)
    is_compiled = description.tuning.parser == "compiled" and numeric_keys(parser)
    return (CompiledSource if is_compiled else ChunkSource)(description, parser)


def _augment_and_transform(description: FilesDescription, traces: Traces) -> tuple[Augment | None, Transform | None]:
    arguments, training = description.arguments, description.arguments.is_training
    augment, later = None, arguments.label_transform
    if (function := augment_function(description)) is not None:
        first, later = (
            (Transform(None, training, later), None) if description.transforms_labels_first else (None, later)
        )
        augment = Augment(function, first)
    has_transform = arguments.transform is not None or later is not None
    return augment, Transform(arguments.transform, training, later, description, traces) if has_transform else None
