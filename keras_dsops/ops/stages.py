"""Stages for the pipeline's own use. Unlike the `Dataset` methods, they start quickly: see `internals.tracing`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops import internals
from keras_dsops.ops.common import determinism, variant_of
from keras_dsops.ops.python_calls import call_python, is_exiting
from keras_dsops.storage.buffers import watched_integer


def _stage(op: Callable[..., tf.Tensor], dataset: tf.data.Dataset, traced: Any, spec: Any, **options: Any) -> Any:
    variant = op(
        input_dataset=variant_of(dataset),
        other_arguments=traced.captured_inputs,
        f=traced,
        **options,
        **internals.output_signature(spec),
    )
    return internals.VariantDataset(variant, spec, [dataset], traced)


def apply(
    dataset: tf.data.Dataset,
    function: Callable[..., Any],
    calls: int | None = None,
    deterministic: bool = True,
    one_thread: bool = True,
) -> tf.data.Dataset:
    """A map. On `one_thread` small ops cost less, but an error does not name the op that raised it.

    A parallel map on `one_thread` must have no `tf.cond` or loop: those wait for the same threads, and hang.
    """
    return apply_traced(dataset, *internals.trace(function, dataset.element_spec), calls, deterministic, one_thread)


def apply_traced(
    dataset: tf.data.Dataset,
    traced: Any,
    spec: Any,
    calls: int | None = None,
    deterministic: bool = True,
    one_thread: bool = True,
) -> tf.data.Dataset:
    """`apply`, for what `internals.trace` returned."""
    options = {"use_inter_op_parallelism": not one_thread, "preserve_cardinality": True}
    if calls is None:
        return _stage(tf.raw_ops.MapDataset, dataset, traced, spec, **options)
    parallel = {"num_parallel_calls": calls, "deterministic": determinism(deterministic)}
    return _stage(tf.raw_ops.ParallelMapDatasetV2, dataset, traced, spec, **options, **parallel)


def flat_map(dataset: tf.data.Dataset, function: Callable[..., tf.data.Dataset]) -> tf.data.Dataset:
    traced, result = internals.trace(function, dataset.element_spec)
    return _stage(tf.raw_ops.FlatMapDataset, dataset, traced, result.element_spec)


def map_rows(function: Callable[..., tf.Tensor], *rows: Any) -> tf.Tensor:
    """Like `tf.map_fn`, for results of one shape, each of which is written straight into the output.

    `tf.map_fn` holds them all until it stacks them, which scatters the heap and costs page faults.
    """
    row_spec = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape[1:], each.dtype), rows)
    traced, spec = internals.trace(function, row_spec)
    return tf.raw_ops.MapDefun(
        arguments=tf.nest.flatten(rows),
        captured_inputs=traced.captured_inputs,
        f=traced,
        **internals.output_signature(spec),
    )[0]


def from_python(
    generate: Callable[..., Iterator[Any]], arguments: Sequence[tf.Tensor], spec: Any, eager: bool = False
) -> tf.data.Dataset:
    """What `generate(*integers)` yields: arrays in the structure of `spec`, or if `eager`, flat lists of tensors.

    The generator is dropped soon after its iterator, when TensorFlow lets go of the array that holds its number.
    `GeneratorDataset` is avoided because it calls `mallopt`: from then on, the whole process gets fresh pages
    from the system for every tensor over 128 KiB.
    """
    running: dict[int, Iterator[Any]] = {}
    numbers = itertools.count()
    dtypes = internals.output_signature(spec)["output_types"]

    def begin(*values: np.ndarray) -> np.ndarray:
        number = next(numbers)
        running[number] = generate(*map(int, values))
        return watched_integer(number, functools.partial(running.pop, number))

    def advance(number: np.ndarray) -> list[np.ndarray]:
        if is_exiting():
            raise StopIteration
        values = tf.nest.flatten(next(running[int(number)]))
        return [
            np.asarray(value, dtype.as_numpy_dtype) if np.isscalar(value) else value
            for value, dtype in zip(values, dtypes, strict=True)
        ]

    def elements(_: tf.Tensor) -> tf.data.Dataset:
        number, steps = call_python(begin, arguments, tf.int64), tf.data.Dataset.range(2**62)
        step, _ = internals.trace(lambda _: call_python(advance, [number], dtypes, eager), steps.element_spec)
        # A map that need not preserve the cardinality ends at StopIteration.
        return _stage(tf.raw_ops.MapDataset, steps, step, spec, use_inter_op_parallelism=False)

    return flat_map(tf.data.Dataset.range(1), elements)


def records_from(path: tf.Tensor, compression: tf.Tensor, offset: tf.Tensor) -> tf.data.Dataset:
    """A file's records from an uncompressed byte offset on. It works only inside a dataset's function."""
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=path, compression_type=compression, buffer_size=2**16, byte_offsets=offset
    )
    return internals.VariantDataset(variant, tf.TensorSpec([], tf.string))


def with_spec(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Declares shapes that TensorFlow cannot infer."""
    return internals.VariantDataset(variant_of(dataset), element_spec, [dataset])


def with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Declares a cardinality that a pass may fall short of, as a resumed one does.

    The repeat of an empty dataset of unknown length counts as infinite, yet ends at once.
    """
    absent = tf.experimental.Optional.empty
    nothing = flat_map(
        tf.data.Dataset.range(0), lambda _: tf.data.Dataset.from_tensors(absent(dataset.element_spec).get_value())
    )
    return dataset.concatenate(nothing.repeat()).take(length)


def next_tensors(iterator: internals.EagerIterator) -> Callable[[], list[tf.Tensor]]:
    """A function that gives the iterator's next element as a flat list."""
    return functools.partial(tf.raw_ops.IteratorGetNext, **iterator.arguments_of_get_next())


def cancellable_reader(dataset: tf.data.Dataset, cancellation: Any) -> Callable[[], list[tf.Tensor]]:
    """Like `next_tensors`, but a read can be broken off from another thread."""
    return functools.partial(internals.EagerIterator(dataset).next_tensors_unless_cancelled, cancellation)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Our stages have their sizes and shapes already.

    The tuner's thread would hold up an iterator's end while it sleeps, and rewriting the graph would delay its start.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
