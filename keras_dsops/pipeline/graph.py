"""The graph of one pass: read, parse, decode, assemble."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_dsops import internals, ops
from keras_dsops.ops import stages
from keras_dsops.ops.rows import in_slices, row_count
from keras_dsops.options import parallel_calls, window_bytes
from keras_dsops.pipeline import fast_reader, keras_checks, portable_reader, window_graph
from keras_dsops.pipeline.caching import fill_cache
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Columns
from keras_dsops.pipeline.recipe import Recipe
from keras_dsops.pipeline.service_reader import ServiceReader
from keras_dsops.records import paths

_LARGE_TENSOR_BYTES = 2**16


def one_pass(recipe: Recipe, key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
    """The batches of the epoch that `key` stands for, from step `start` on."""
    if recipe.service and isinstance(recipe.reader, Layout):
        to_batches = functools.partial(batches_from_records, recipe.in_order())
        return ServiceReader(recipe, recipe.reader, recipe.service, to_batches).dataset(key, start).prefetch(2)
    if (cache := recipe.cache) and isinstance(recipe.reader, Layout):
        rows = cache.row_numbers(recipe, recipe.reader, key, start)
        batches = _batches(recipe, _per_chunk(recipe, rows, lambda chunk: _element(recipe, cache.columns(chunk), key)))
    else:
        batches = batches_from_records(recipe, read(recipe, key, start), key)
    return batches.prefetch(2 * recipe.batches_per_chunk)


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
        return reader.jobs(order, start, recipe.batch_size, window_bytes(tuning), recipe.remainder == "drop", buffers)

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
    with internals.tracing(own_code=True):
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
    return x, y, zero_weights(y, weight[0] if weight else None, rows < count)


def zero_weights(label: Any, weight: Any, is_real: tf.Tensor) -> Any:
    """Sample weights that are zero on filler rows."""
    if weight is None:
        return tf.nest.map_structure(lambda _: tf.cast(is_real, tf.float32), label)

    def masked(values: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(is_real, [-1] + [1] * (values.shape.rank - 1)), values, tf.zeros_like(values))

    return tf.nest.map_structure(masked, weight)


def _batches(recipe: Recipe, elements: tf.data.Dataset) -> tf.data.Dataset:
    tuning, transform = recipe.tuning, recipe.transform
    batches = _sliced(recipe, elements)
    size = None if recipe.remainder == "keep" else recipe.local_batch_size
    batches = stages.with_spec(batches, with_batch_size(batches.element_spec, size))
    if transform is not None:
        with internals.tracing(own_code=False):
            batches = batches.map(
                lambda x, *rest: (transform(x), *rest) if rest else transform(x),
                num_parallel_calls=parallel_calls(tuning),
                deterministic=tuning.deterministic,
            )
    if recipe.feeds_model and keras_checks.wraps_integers(batches.element_spec):
        batches = stages.apply(batches, keras_checks.check_integers)
    if tuning.intra_op_parallelism is not None:
        batches = ops.max_intra_op_parallelism(batches, tuning.intra_op_parallelism)
    return batches


def _sliced(recipe: Recipe, elements: tf.data.Dataset) -> tf.data.Dataset:
    """`rebatch` copies, but costs less for each tensor than slices do."""
    size = recipe.local_batch_size
    if recipe.batches_per_chunk == 1:
        return elements
    if recipe.batch_bytes < _LARGE_TENSOR_BYTES * len(tf.nest.flatten(elements.element_spec)):
        return elements.rebatch(size)
    return stages.flat_map(elements, lambda *parts: in_slices(parts if len(parts) > 1 else parts[0], size))


def with_batch_size(element_spec: Any, size: int | None) -> Any:
    def resized(spec: Any) -> Any:
        return tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec

    return tf.nest.map_structure(resized, element_spec)
