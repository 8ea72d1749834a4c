"""Puts the rows that several sources deliver into the batches of a mix."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_dsops.ops import stages
from keras_dsops.ops.rows import row_count
from keras_dsops.plan.mixing import MixPlan
from keras_dsops.plan.sampling import PERIOD
from keras_dsops.plan.window import Epoch, Share
from keras_dsops.tfdata.chunking import Chunking
from keras_dsops.tfdata.chunks import PassStart
from keras_dsops.tfdata.decoding.shaping import pad_value


class Portions(NamedTuple):
    """One source's rows. Unless they all have one shape, each element is one step's.

    `paddings` has a value for each tensor of an element, or `None` for 0 or an empty string. With
    `has_planned_widths`, a portion is as wide for a worker that has only a filler of it as for the others.
    """

    dataset: tf.data.Dataset
    paddings: Sequence[Any]
    has_planned_widths: bool


def has_one_shape(element_spec: Any) -> bool:
    specs = tf.nest.flatten(element_spec)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)


def common_spec(element_specs: Sequence[Any], rows: int | None = None) -> Any:
    """That of elements which are joined from these."""

    def common(*specs: Any) -> Any:
        first, *others = (_with_rows(spec, rows) for spec in specs)
        return first.most_specific_common_supertype(others)

    return tf.nest.map_structure(common, *element_specs)


def _with_rows(spec: Any, rows: int | None) -> Any:
    if isinstance(spec, tf.TensorSpec):
        return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec([None, *spec.shape[1:]], spec.dtype)
    return tf.RaggedTensorSpec([None, *spec.shape[1:]], spec.dtype, spec.ragged_rank, spec.row_splits_dtype)


def mixed_batches(
    sources: Sequence[Portions], plan: MixPlan, share: Share, chunking: Chunking, calls: int, start: PassStart
) -> tf.data.Dataset:
    """Rows are joined a chunk at a time, and the chunks cut into batches."""
    spec = common_spec([source.dataset.element_spec for source in sources])
    # A power of two divides the period, so the sizes of the chunks repeat too.
    batches = min(1 << chunking.batches.bit_length() - 1, PERIOD) if has_one_shape(spec) else 1
    chunking = Chunking(chunking.batch_rows, chunking.row_bytes, batches)

    def chunk_sizes(epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        if steps := plan.steps_of(epoch, first_step)[:PERIOD]:
            yield np.add.reduceat(plan.delivered_rows(steps, share), np.arange(0, len(steps), batches))

    def orders(epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        steps = plan.steps_of(epoch, first_step)
        return (plan.order(steps[first : first + batches], share) for first in range(0, len(steps), batches))

    def joined(order: tf.Tensor, *chunks: Any) -> Any:
        paddings = zip(*(source.paddings for source in sources), strict=True)
        tensors = zip(*map(tf.nest.flatten, chunks), strict=True)
        planned = [number for number, source in enumerate(sources) if source.has_planned_widths]
        return tf.nest.pack_sequence_as(spec, list(map(functools.partial(_joined, order, planned), tensors, paddings)))

    def chunks(sizes: tf.Tensor) -> tf.data.Dataset:
        aligned = [
            each.rebatch(sizes[:, number]).prefetch(1) if has_one_shape(each.element_spec) else each
            for number, (each, *_) in enumerate(sources)
        ]
        zipped = tf.data.Dataset.zip(start.from_python(orders, tf.TensorSpec([None], tf.int32)).prefetch(2), *aligned)
        return stages.with_spec(stages.apply(zipped, joined, calls, one_thread=has_one_shape(spec)), spec)

    mixed = stages.flat_map(start.from_python(chunk_sizes, tf.TensorSpec([None, len(sources)], tf.int64)), chunks)
    rows = None if plan.batch_spec.remainder == "keep" else chunking.batch_rows
    return stages.with_spec(chunking.cut(mixed), common_spec([spec], rows)).prefetch(2 * batches)


def _joined(order: tf.Tensor, planned: list[int], tensors: Sequence[Any], paddings: Sequence[Any]) -> Any:
    if isinstance(tensors[0], tf.SparseTensor):
        joined = tf.sparse.concat(0, list(tensors), expand_nonconcat_dims=True)
        return _sparse_rows(joined, order, _widest(order, [], tensors))
    if isinstance(tensors[0], tf.Tensor) and not all(tensor.shape[1:].is_fully_defined() for tensor in tensors):
        widest = _widest(order, planned, tensors)
        tensors = [_resized(tensor, widest, padding) for tensor, padding in zip(tensors, paddings, strict=True)]
    joined = tf.concat(tensors, 0)
    # For rows of one number, this takes two thirds of the time of `gather`.
    return tf.gather_nd(joined, tf.expand_dims(order, 1)) if joined.shape.rank == 1 else tf.gather(joined, order)


def _widest(order: tf.Tensor, planned: list[int], tensors: Sequence[Any]) -> tf.Tensor:
    """The shape of a row. A source that gave only a filler does not count, unless it is among `planned`."""
    shapes = tf.stack([tf.shape(tensor) for tensor in tensors])
    sources = tf.searchsorted(tf.cumsum(shapes[:, 0]), order, "right")
    sources = tf.concat([sources, tf.constant(planned, tf.int32)], 0)
    return tf.reduce_max(tf.gather(shapes[:, 1:], sources), 0)


def _resized(tensor: tf.Tensor, shape: tf.Tensor, padding: Any) -> tf.Tensor:
    extra = tf.concat([[0], shape - tf.shape(tensor)[1:]], 0)
    zeros, value = tf.zeros_like(extra), pad_value(padding, tensor.dtype)
    padded = tf.pad(tensor, tf.stack([zeros, tf.maximum(extra, 0)], 1), constant_values=value)
    return tf.slice(padded, zeros, tf.shape(tensor) + extra)


def _sparse_rows(tensor: tf.SparseTensor, order: tf.Tensor, row_shape: tf.Tensor) -> tf.SparseTensor:
    """`tf.gather`, for an order that has no row twice."""
    count = tf.size(order, tf.int64)
    places = tf.scatter_nd(tf.cast(order, tf.int64)[:, None], tf.range(1, count + 1), row_count(tensor)[None]) - 1
    rows = tf.gather(places, tensor.indices[:, 0])
    indices = tf.concat([rows[:, None], tensor.indices[:, 1:]], 1)
    shape = tf.concat([[count], tf.cast(row_shape, tf.int64)], 0)
    return tf.sparse.reorder(tf.sparse.retain(tf.SparseTensor(indices, tensor.values, shape), rows >= 0))
