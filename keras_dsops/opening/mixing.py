"""`mix`."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_dsops.datasets.base import DescribedDataset
from keras_dsops.datasets.specs import PartSpec, has_one_shape
from keras_dsops.internals.keras_input import KerasInput
from keras_dsops.loader.arguments import names_in
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.mix_description import MixDescription
from keras_dsops.messages import check_int, listing
from keras_dsops.opening.files import front_end_for
from keras_dsops.plan import hashing
from keras_dsops.plan.sampling import PERIOD
from keras_dsops.structures import named_parts

MAX_STEPS = 2**36
_ALIGN = "Line them up with `inputs={name: stored_name}`, `label`, `features` or `transform`."


def mix(datasets: Iterable[Any], weights: Iterable[float], *, steps: int | None = None) -> Any:
    """Rows of several datasets, in proportion to `weights` in every batch.

    Each dataset is read without replacement, pass after pass, and carries on from one epoch to the next. The result
    has a length, and works with `Resume`, `distribute` and `export`, which uses the first dataset's parsing.

    >>> train = mix([parsed_tfrecords("web/", label="y"), parsed_tfrecords("books/", label="y")], [0.7, 0.3])

    Args:
        datasets: Results of `parsed_tfrecords`, `from_tfds` or `mix`, with one format, structure and batch size.
            They may differ in stored names, compression, `where`, `sample`, `cache`, `service` and `transform`.
        weights: A number for each. Only their proportions matter.
        steps: The batches in an epoch, all of them full. Default: the sum of the datasets' lengths.
    """
    given, shares = _checked_datasets(datasets), _checked_weights(weights)
    if len(shares) != len(given):
        raise ValueError(f"`weights` needs a number for each of the {len(given)} datasets. Received: {len(shares)}")
    cursors = [dataset._cursor for dataset in given]
    cursor = Cursor(hashing.derive(*(each.seed for each in cursors)), all(each.is_seeded for each in cursors))
    mixed = type(given[0])(_mix_pipeline(given, shares, steps), cursor, follows_rules=True)
    mixed.class_names = next((dataset.class_names for dataset in given if dataset.class_names), None)
    return mixed


def _mix_pipeline(given: Sequence[DescribedDataset], weights: Sequence[float], steps: int | None) -> Any:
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
    return front_end_for(description.first.arguments).mixer_of(
        description, [each for dataset in itertools.compress(given, weights) for each in dataset._pipeline.sources]
    )


def _checked_datasets(datasets: Any) -> list[DescribedDataset]:
    is_list = isinstance(datasets, Iterable) and not (
        isinstance(datasets, KerasInput | Mapping | str) or hasattr(datasets, "element_spec")
    )
    if not (is_list and (given := list(datasets))):
        raise TypeError(f"`datasets` must be a list of one or more datasets. Received: {type(datasets).__name__}")
    for number, dataset in enumerate(given):
        if not isinstance(dataset, DescribedDataset):
            raise TypeError(
                f"`datasets[{number}]` must be what `parsed_tfrecords` returned, but is a {type(dataset).__name__}. "
                "Use `where=` and `transform=` in place of `filter` and `map`, or call those on the mix. A mix needs "
                "no `repeat`."
            )
    if len(set(map(type, given))) > 1:
        raise ValueError("The datasets of a mix need one `format`.")
    if any(getattr(dataset, "_is_placed", False) for dataset in given):
        raise ValueError("Call `for_rank` and `to` on the mix, and not on its loaders.")
    if len({tuple(dataset.class_names) for dataset in given if dataset.class_names}) > 1:
        raise ValueError("The datasets have different `class_names`, so one label would stand for two classes.")
    return given


def _checked_weights(weights: Any) -> list[float]:
    shares: list[Any] = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Mapping) else []
    if not (all(isinstance(share, numbers.Real) and 0 <= float(share) < math.inf for share in shares) and any(shares)):
        raise ValueError(f"`weights` must be a list of numbers, none negative and not all 0. Received: {weights!r}")
    return [float(share) / float(max(shares)) for share in shares]


def _check_match(first: DescribedDataset, other: DescribedDataset, number: int) -> None:
    both = f"`datasets[0]` and `datasets[{number}]`"
    sizes = [dataset._description.batch_spec.batch_size for dataset in (first, other)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{both} have the batch sizes {sizes[0]} and {sizes[1]}. Give all that of the mix.")
    own, theirs = (dict(named_parts(dataset._specs)) for dataset in (first, other))
    if unmatched := sorted(own.keys() ^ theirs.keys()):
        raise ValueError(f"Only one of {both} has {listing(unmatched)}. {_ALIGN}")
    for name, spec in own.items():
        if not _can_be_joined(spec, theirs[name]):
            raise ValueError(f"{both} differ in {name}: {_brief(spec)} and {_brief(theirs[name])}. {_ALIGN}")


def _can_be_joined(one: PartSpec, other: PartSpec) -> bool:
    sizes = zip(one.shape[1:], other.shape[1:], strict=False)
    agree = len(one.shape) == len(other.shape) and all(None in pair or pair[0] == pair[1] for pair in sizes)
    return dataclasses.replace(one, shape=other.shape) == other and (agree or not (one.shape and other.shape))


def _brief(spec: PartSpec) -> str:
    return f"{f'{spec.layout} ' * (not spec.is_dense)}{spec.dtype} of shape {spec.shape[1:]}"


def _check_padding(dataset: DescribedDataset, number: int) -> None:
    """Nothing says what a transform has made of its input's padding."""
    first, spec = dataset._description.first, dataset._specs
    inputs = [each for each in first.delivered if each.name in names_in(first.selectors.inputs, "inputs")]
    padded = [feature.name for feature in inputs if feature.padding and not feature.is_dense]
    if first.arguments.transform and padded and not has_one_shape(spec if first.selectors.label is None else spec[0]):
        raise ValueError(
            f"A mix pads what a `transform` returns with 0, but `datasets[{number}]` pads {listing(padded)} with "
            "another value. Let the transform return one width, or call `map` on the mix in its place."
        )
