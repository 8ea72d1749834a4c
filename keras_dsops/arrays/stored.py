"""Parses a chunk's records into the values of each stored key."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_dsops.arrays.ragged import Ragged
from keras_dsops.loader.raw import RawRecords
from keras_dsops.plan.blocks import starts_of
from keras_dsops.records.columns import ColumnReader, ColumnSpec, Lists, read_feature_list
from keras_dsops.records.kernels.layouts import BYTES
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.requirements import Requirement


class StoredValues:
    """For each feature, it gives a value for each of its requirements.

    Numbers of a fixed size are `[records, size]`, with their default. Other numbers are `Ragged`, and so are strings,
    each of which is a row of uint8 that still lies in the window. A feature list has one more level, for its steps.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        from keras_dsops.records.kernels import parser  # noqa: F401  # Otherwise the first batch would wait for it.

        self._requirements = {feature.name: feature.requirements() for feature in features}
        # A reader takes each key once, but two features may read one, as `"age"` and `"age:present"` do.
        rounds: list[dict[str, tuple[str, int, Requirement]]] = []
        self._lists: list[tuple[str, int, Requirement]] = []
        for name, requirements in self._requirements.items():
            for number, requirement in enumerate(requirements):
                if requirement.is_list:
                    self._lists.append((name, number, requirement))
                    continue
                if (own := next((each for each in rounds if requirement.key not in each), None)) is None:
                    rounds.append(own := {})
                own[requirement.key] = name, number, requirement
        self._rounds = [
            (list(each.values()), ColumnReader([_spec_for(r) for *_, r in each.values()])) for each in rounds
        ]

    def read(self, records: RawRecords, outputs: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
        """`outputs` are as for `ColumnReader.read_apart`."""
        stored: dict[str, list[Any]] = {name: [None] * len(each) for name, each in self._requirements.items()}
        for readers, reader in self._rounds:
            for (name, number, _), values in zip(readers, reader.read_apart(records, outputs), strict=True):
                stored[name][number] = _ragged(records, values) if isinstance(values, Lists) else values
        for name, number, requirement in self._lists:
            steps, splits = read_feature_list(records, requirement.key, requirement.kind or BYTES)
            stored[name][number] = Ragged.of_splits(_ragged(records, steps), splits)
        return stored


def _spec_for(requirement: Requirement) -> ColumnSpec:
    key, kind, default = requirement.key, requirement.kind or BYTES, requirement.default
    if kind == BYTES or (requirement.optional and default is None):
        return ColumnSpec([key], kind)
    return ColumnSpec([key], kind, requirement.size, {} if default is None else {key: list(default)})


def _ragged(records: RawRecords, lists: Lists) -> Ragged:
    values = lists.values
    strings = values.ndim == 2 and Ragged(records.data, values[:, 0].copy(), values[:, 1] - values[:, 0])
    return Ragged.of_splits(values if strings is False else strings, lists.splits)


def with_default(lists: Ragged, default: Sequence[Any]) -> Any:
    """The values of all rows end to end, with `default` in place of each row that is empty."""
    if lists.lengths.all():
        return lists.flat()
    values = lists.flat()
    if isinstance(values, Ragged):
        joined: Any = Ragged.of_bytes(list(itertools.chain(values.as_bytes(), default)))
    else:
        joined = np.concatenate([values, np.array(default, values.dtype)])
    is_empty, starts = lists.lengths == 0, starts_of(lists.lengths)
    return Ragged(
        joined, np.where(is_empty, len(values), starts), np.where(is_empty, len(default), lists.lengths)
    ).flat()
