"""The graph of one pass: read, parse, decode, assemble."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_dsops import internals, ops
from keras_dsops.ops import stages
from keras_dsops.ops.python_calls import FunctionOwner
from keras_dsops.ops.rows import in_slices, row_count, rows_of
from keras_dsops.options import Service, parallel_calls, window_bytes
from keras_dsops.pipeline import elements, fast_reader, portable_reader, window_graph
from keras_dsops.pipeline.caching import fill_cache
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Columns
from keras_dsops.pipeline.recipe import Recipe
from keras_dsops.pipeline.service_reader import ServiceReader
from keras_dsops.pipeline.weights import zero_weights
from keras_dsops.records import paths

_LARGE_TENSOR_BYTES = 2**16


def one_pass(recipe: Recipe, key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
    """The batches of the epoch that `key` stands for, from step `start` on."""
    if recipe.service and isinstance(recipe.reader, Layout):
        return _from_service(recipe.in_order(), recipe.reader, recipe.service, key, start).prefetch(2)
    if (cache := recipe.cache) and isinstance(recipe.reader, Layout):
        rows = cache.row_numbers(recipe, recipe.reader, key, start)
        batches = _batches(recipe, _per_chunk(recipe, rows, lambda chunk: _element(recipe, cache.columns(chunk), key)))
    else:
        batches = batches_from_records(recipe, read(recipe, key, start), key)
    return _finished(recipe, _transformed(recipe, batches)).prefetch(2 * recipe.batches_per_chunk)


def _from_service(
    recipe: Recipe, layout: Layout, service: Service, key: tf.Tensor, start: tf.Tensor
) -> tf.data.Dataset:
    transform, is_transformed = recipe.transform, False

    def on_workers(chunks: tf.data.Dataset, key: tf.Tensor, steps: tf.data.Dataset) -> tf.data.Dataset:
        nonlocal is_transformed
        batches = batches_from_records(recipe, chunks, key)
        if transform and transform.can_run_on_workers(batches.element_spec):
            share = recipe.share
            seeds = stages.apply(steps, lambda step: tf.stack([key, step * share.replicas + share.first]))
            batches, is_transformed = transform.over_seeded(batches, seeds, parallel_calls(recipe.tuning)), True
        return _with_thread_limit(recipe, batches)

    batches = ServiceReader(recipe, layout, service, on_workers).dataset(key, start)
    return _finished(recipe, batches if is_transformed else _transformed(recipe, batches))


def read(recipe: Recipe, key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
    """Chunks of serialized records. Each is a whole number of batches, but for the epoch's last."""
    reader, tuning = recipe.reader, recipe.tuning
    if isinstance(reader, Layout) and tuning.reader == "portable":
        order = recipe.order_key(key)
        return portable_reader.read_chunks(
            reader, recipe.plan(reader), order, start, recipe.chunk_rows, tuning.cycle_length
        )

    buffers = window_graph.WindowBuffers()

    def jobs(key: int, start: int) -> Iterator[window_graph.WindowJob]:
        order = recipe.order_key(key)
        if isinstance(reader, Layout):
            return fast_reader.indexed_jobs(reader, recipe.plan(reader), buffers, order, start)
        # These go with the pass: Keras keeps a dataset of unknown length in a reference cycle.
        own = window_graph.WindowBuffers()
        return reader.jobs(order, start, recipe.batch_size, window_bytes(tuning), recipe.remainder == "drop", own)

    return window_graph.read_chunks(jobs, key, start, recipe.chunk_rows, tuning.cycle_length)


def parse(recipe: Recipe, chunks: tf.data.Dataset) -> tf.data.Dataset:
    return recipe.parser.parse_dataset(chunks.prefetch(1), parallel_calls(recipe.tuning), recipe.tuning.deterministic)


def batches_from_records(recipe: Recipe, chunks: tf.data.Dataset, key: tf.Tensor) -> tf.data.Dataset:
    return batches_from_parsed(recipe, parse(recipe, chunks), key)


def batches_from_parsed(recipe: Recipe, parsed: tf.data.Dataset, key: tf.Tensor) -> tf.data.Dataset:
    return _batches(
        recipe, _per_chunk(recipe, parsed, lambda values: _element(recipe, recipe.parser.columns(values), key))
    )


def with_cache(recipe: Recipe, place: bool | paths.Path) -> Recipe:
    """Parses and decodes every record once, unless `place` is a directory that has the result."""
    whole = dataclasses.replace(recipe.in_order(), shuffle=False, remainder="keep", batch_size=recipe.bulk_rows)
    owner = FunctionOwner()
    with internals.tracing(own_code=True), owner.collecting():
        zero = tf.constant(0, tf.int64)
        columns = _per_chunk(whole, parse(whole, read(whole, zero, zero)), whole.parser.columns)
    return dataclasses.replace(recipe, cache=fill_cache(recipe, stages.untuned(columns), place))


def _per_chunk(recipe: Recipe, chunks: tf.data.Dataset, function: Callable[[Any], Any]) -> tf.data.Dataset:
    tuning = recipe.tuning
    return stages.apply(
        chunks, function, parallel_calls(tuning), tuning.deterministic, not recipe.parser.decodes_one_by_one
    )


def _element(recipe: Recipe, columns: Columns, key: tf.Tensor) -> Any:
    if recipe.remainder != "pad":
        parts = recipe.roles.assemble(recipe.parser.finish(columns, key))
        return parts if len(parts) > 1 else parts[0]
    # Copies of real rows are valid for any lookup or decoder downstream, which zeros might not be.
    count = row_count(columns)
    rows = tf.range(count + -count % recipe.local_batch_size)
    padded = tf.nest.map_structure(lambda column: tf.gather(column, rows % count), columns)
    x, y, *weight = recipe.roles.assemble(recipe.parser.finish(padded, key))
    element = x, y, zero_weights(y, weight[0] if weight else None, rows < count)
    return (*element, rows < count) if recipe.drops_fillers else element


def _batches(recipe: Recipe, chunks: tf.data.Dataset) -> tf.data.Dataset:
    batches = _sliced(recipe, chunks)
    size = None if recipe.remainder == "keep" else recipe.local_batch_size
    return stages.with_spec(batches, with_batch_size(batches.element_spec, size))


def _transformed(recipe: Recipe, batches: tf.data.Dataset) -> tf.data.Dataset:
    tuning = recipe.tuning
    return recipe.transform.over(batches, parallel_calls(tuning), tuning.deterministic) if recipe.transform else batches


def _finished(recipe: Recipe, batches: tf.data.Dataset) -> tf.data.Dataset:
    if recipe.drops_fillers:  # Only now, because `transform` may rely on a static batch size.
        batches = stages.apply(batches, lambda x, y, w, is_real: rows_of((x, y, w), 0, tf.math.count_nonzero(is_real)))
    if recipe.feeds_model and elements.wraps_integers(batches.element_spec):
        batches = stages.apply(batches, elements.check_integers)
    return _with_thread_limit(recipe, batches)


def _with_thread_limit(recipe: Recipe, batches: tf.data.Dataset) -> tf.data.Dataset:
    threads = recipe.tuning.intra_op_parallelism
    return batches if threads is None else ops.max_intra_op_parallelism(batches, threads)


def _sliced(recipe: Recipe, chunks: tf.data.Dataset) -> tf.data.Dataset:
    """`rebatch` copies, but costs less for each tensor than slices do."""
    size = recipe.local_batch_size
    if recipe.batches_per_chunk == 1:
        return chunks
    if recipe.batch_bytes < _LARGE_TENSOR_BYTES * len(tf.nest.flatten(chunks.element_spec)):
        return chunks.rebatch(size)
    return stages.flat_map(chunks, lambda *parts: in_slices(parts if len(parts) > 1 else parts[0], size))


def with_batch_size(element_spec: Any, size: int | None) -> Any:
    def resized(spec: Any) -> Any:
        return tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec

    return tf.nest.map_structure(resized, element_spec)
