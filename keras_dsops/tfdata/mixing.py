"""`mix`, and the graph that puts the rows of several datasets into its batches."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_dsops.loader.arguments import Selector, names_in
from keras_dsops.loader.chunks import Chunking
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import MixDescription
from keras_dsops.messages import check_int, listing
from keras_dsops.ops import stages
from keras_dsops.ops.rows import row_count
from keras_dsops.options import parallel_calls
from keras_dsops.plan import hashing
from keras_dsops.plan.sampling import PERIOD
from keras_dsops.plan.window import Epoch
from keras_dsops.schema.schema import features_of
from keras_dsops.tfdata.decoding.shaping import pad_value
from keras_dsops.tfdata.elements import named_parts, with_batch_size
from keras_dsops.tfdata.passes import PassStart
from keras_dsops.tfdata.pipeline import Pipeline, cut_into_batches
from keras_dsops.tfdata.record_dataset import RecordDataset

MAX_STEPS = 2**36
_ALIGN = "Line them up with `inputs={name: stored_name}`, `label`, `features` or `transform`."


class MixPipeline:
    """Each of `members` gives its rows of each batch. Unless they all have one shape, an element is one step's."""

    def __init__(self, description: MixDescription, alone: Sequence[Pipeline]) -> None:
        self.description = description
        self.members = [pipeline.like(description.portions_of(number)) for number, pipeline in enumerate(alone)]

    def like(self, description: MixDescription) -> Self:
        return type(self)(description, self.members)

    def change_for(self, purpose: str) -> str | None:
        return next(filter(None, (member.change_for(purpose) for member in self.members)), None)

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        """Rows are joined a chunk at a time, and the chunks cut into batches."""
        seeds = (tf.bitwise.bitwise_xor(start.epoch_seed, each.description.seed_salt) for each in self.members)
        portions = [each.one_pass(start._replace(epoch_seed=next(seeds))) for each in self.members]
        spec = _common_spec([each.element_spec for each in portions])
        self._chunking = chunking = self._chunking_for(spec)
        paddings = [_paddings(member, each.element_spec) for member, each in zip(self.members, portions, strict=True)]
        # A worker that has only a padding row of these portions still knows their width.
        planned = [number for number, member in enumerate(self.members) if member.description.plan.arranger]

        def joined(order: tf.Tensor, *chunks: Any) -> Any:
            tensors = zip(*map(tf.nest.flatten, chunks), strict=True)
            parts = map(functools.partial(_joined, order, planned), tensors, zip(*paddings, strict=True))
            return tf.nest.pack_sequence_as(spec, list(parts))

        def chunks(sizes: tf.Tensor) -> tf.data.Dataset:
            aligned = [
                each.rebatch(sizes[:, number]).prefetch(1) if has_one_shape(each.element_spec) else each
                for number, each in enumerate(portions)
            ]
            orders = start.from_python(self._orders, tf.TensorSpec([None], tf.int32)).prefetch(2)
            calls = parallel_calls(self.description.first.arguments.tuning)
            mixed = stages.apply(tf.data.Dataset.zip(orders, *aligned), joined, calls, one_thread=has_one_shape(spec))
            return stages.with_spec(mixed, spec)

        sizes = start.from_python(self._chunk_sizes, tf.TensorSpec([None, len(portions)], tf.int64))
        batches = cut_into_batches(stages.flat_map(sizes, chunks), chunking)
        rows = None if self.description.batch_spec.remainder == "keep" else chunking.batch_rows
        return stages.with_spec(batches, with_batch_size(spec, rows)).prefetch(2 * chunking.batches)

    def _chunking_for(self, spec: Any) -> Chunking:
        description = self.description
        rows = len(description.share.rows(description.batch_spec.batch_size))
        row_bytes, tuning = max(each.row_bytes for each in description.members), description.first.arguments.tuning
        most = Chunking.within_budget(rows, row_bytes, tuning, holds_windows=True).batches
        # A power of two divides the period, so the sizes of the chunks repeat too.
        return Chunking(rows, row_bytes, min(1 << most.bit_length() - 1, PERIOD) if has_one_shape(spec) else 1)

    def _chunk_sizes(self, epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        plan = self.description.plan
        if steps := plan.steps_of(epoch, first_step)[:PERIOD]:
            firsts = np.arange(0, len(steps), self._chunking.batches)
            yield np.add.reduceat(plan.delivered_rows(steps, self.description.share), firsts)

    def _orders(self, epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        plan, batches = self.description.plan, self._chunking.batches
        steps = plan.steps_of(epoch, first_step)
        for first in range(0, len(steps), batches):
            yield plan.order(steps[first : first + batches], self.description.share)


def has_one_shape(element_spec: Any) -> bool:
    specs = tf.nest.flatten(element_spec)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)


def _common_spec(element_specs: Sequence[Any]) -> Any:
    """That of elements which are joined from these."""

    def common(*specs: Any) -> Any:
        first, *others = map(_with_any_rows, specs)
        return first.most_specific_common_supertype(others)

    return tf.nest.map_structure(common, *element_specs)


def _with_any_rows(spec: Any) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec([None, *spec.shape[1:]], spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)([None, *spec.shape[1:]], spec.dtype)


def _paddings(member: Pipeline, element_spec: Any) -> list[Any]:
    """A value for each tensor of an element, or `None` for 0 or an empty string."""
    by_name = {feature.name: feature.padding for feature in member.description.features}

    def of_selector(selector: Selector) -> Any:
        if isinstance(selector, Mapping):
            return {key: of_selector(part) for key, part in selector.items()}
        return by_name[selector] if isinstance(selector, str) else None

    selectors, paddings = member.description.selectors, list[Any]()
    specs = (element_spec,) if selectors.label is None else element_spec
    changes = (member.transform.function, member.transform.label_function, None) if member.transform else [None] * 3
    for spec, selector, change in zip(specs, vars(selectors).values(), changes, strict=False):
        own, count = tf.nest.flatten(of_selector(selector)), len(tf.nest.flatten(spec))
        paddings += own if selector is not None and not change and len(own) == count else [None] * count
    return paddings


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
    """The shape of a row. A source that gave only a padding row does not count, unless it is among `planned`."""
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


def mix(datasets: Iterable[RecordDataset], weights: Iterable[float], *, steps: int | None = None) -> RecordDataset:
    """Rows of several datasets, in proportion to `weights` in every batch.

    Each dataset is read without replacement, pass after pass, and carries on from one epoch to the next. The result
    has a length, and works with `Resume`, `distribute` and `export`, which uses the first dataset's parsing.

    >>> train = mix([parsed_tfrecords("web/", label="y"), parsed_tfrecords("books/", label="y")], [0.7, 0.3])

    Args:
        datasets: Results of `parsed_tfrecords`, `from_tfds` or `mix`, with one structure and batch size. They may
            differ in stored names, compression, `where`, `sample`, `cache`, `service` and `transform`.
        weights: A number for each. Only their proportions matter.
        steps: The batches in an epoch, all of them full. Default: the sum of the datasets' lengths.
    """
    given, shares = _checked_datasets(datasets), _checked_weights(weights)
    if len(shares) != len(given):
        raise ValueError(f"`weights` needs a number for each of the {len(given)} datasets. Received: {len(shares)}")
    cursors = [dataset._cursor for dataset in given]
    cursor = Cursor(hashing.derive(*(each.seed for each in cursors)), all(each.is_seeded for each in cursors))
    mixed = RecordDataset(_mix_pipeline(given, shares, steps), cursor, follows_sides=True)
    mixed.class_names = next((dataset.class_names for dataset in given if dataset.class_names), None)
    return mixed


def _mix_pipeline(given: Sequence[RecordDataset], weights: Sequence[float], steps: int | None) -> MixPipeline:
    for number, dataset in enumerate(given):
        dataset._require_index("`mix`")
        _check_match(given[0], dataset, number)
        _check_padding(dataset, number)
    steps = None if steps is None else check_int("steps", steps, 1, MAX_STEPS)
    description = MixDescription.of([dataset._description for dataset in given], weights, steps)
    if not description.plan.mean_rows.all():
        raise ValueError(
            f"A weight is too small to give a row in {PERIOD:,} batches. Raise it, or leave its dataset out."
        )
    return MixPipeline(
        description, [each for dataset in itertools.compress(given, weights) for each in dataset._pipeline.members]
    )


def _checked_datasets(datasets: Any) -> list[RecordDataset]:
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, tf.data.Dataset | Mapping | str)
    if not (is_list and (given := list(datasets))):
        raise TypeError(f"`datasets` must be a list of one or more datasets. Received: {type(datasets).__name__}")
    for number, dataset in enumerate(given):
        if not isinstance(dataset, RecordDataset):
            raise TypeError(
                f"`datasets[{number}]` must be what `parsed_tfrecords` returned, but is a {type(dataset).__name__}. "
                "Use `where=` and `transform=` in place of `filter` and `map`, or call those on the mix. A mix needs "
                "no `repeat`."
            )
    if len({tuple(dataset.class_names) for dataset in given if dataset.class_names}) > 1:
        raise ValueError("The datasets have different `class_names`, so one label would stand for two classes.")
    return given


def _checked_weights(weights: Any) -> list[float]:
    shares: list[Any] = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Mapping) else []
    if not (all(isinstance(share, numbers.Real) and 0 <= float(share) < math.inf for share in shares) and any(shares)):
        raise ValueError(f"`weights` must be a list of numbers, none negative and not all 0. Received: {weights!r}")
    return [float(share) / float(max(shares)) for share in shares]


def _check_match(first: RecordDataset, other: RecordDataset, number: int) -> None:
    both = f"`datasets[0]` and `datasets[{number}]`"
    sizes = [dataset._description.batch_spec.batch_size for dataset in (first, other)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{both} have the batch sizes {sizes[0]} and {sizes[1]}. Give all that of the mix.")
    own, theirs = (dict(named_parts(dataset.element_spec)) for dataset in (first, other))
    if unmatched := sorted(own.keys() ^ theirs.keys()):
        raise ValueError(f"Only one of {both} has {listing(unmatched)}. {_ALIGN}")
    for name, spec in own.items():
        kinds = [(type(each), each.dtype, getattr(each, "ragged_rank", 0)) for each in (spec, theirs[name])]
        if kinds[0] != kinds[1] or not spec.shape[1:].is_compatible_with(theirs[name].shape[1:]):
            raise ValueError(f"{both} differ in {name}: {_brief(spec)} and {_brief(theirs[name])}. {_ALIGN}")


def _brief(spec: Any) -> str:
    kind = {tf.RaggedTensorSpec: "ragged ", tf.SparseTensorSpec: "sparse "}.get(type(spec), "")
    return f"{kind}{spec.dtype.name} of shape {spec.shape[1:]}"


def _check_padding(dataset: RecordDataset, number: int) -> None:
    """Nothing says what a transform has made of its input's padding."""
    first, spec = dataset._description.first, dataset.element_spec
    inputs = features_of(dataset.schema.select(names_in(first.selectors.inputs, "inputs")))
    padded = [feature.name for feature in inputs if feature.padding and not feature.is_dense]
    if first.arguments.transform and padded and not has_one_shape(spec if first.selectors.label is None else spec[0]):
        raise ValueError(
            f"A mix pads what a `transform` returns with 0, but `datasets[{number}]` pads {listing(padded)} with "
            "another value. Let the transform return one width, or call `map` on the mix in its place."
        )
