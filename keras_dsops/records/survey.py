"""A summary of the features in some records, which can be stored and merged."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_dsops.messages import DataError
from keras_dsops.records.wire import UNSET, Table

MAX_FEATURES = 100_000


class Usage(NamedTuple):
    """How one name is used with one kind. The counts of values are those of the `filled` records."""

    records: int = 0
    filled: int = 0
    fewest: int = 2**62
    most: int = 0
    divisor: int = 0

    def merged(self, other: "Usage") -> "Usage":
        return Usage(
            self.records + other.records,
            self.filled + other.filled,
            min(self.fewest, other.fewest),
            max(self.most, other.most),
            math.gcd(self.divisor, other.divisor),
        )


@dataclasses.dataclass
class Survey:
    """`features[name, is_list][kind]` for `records` records, besides `foreign` ones of another type."""

    records: int = 0
    foreign: int = 0
    features: dict[tuple[str, bool], dict[int, Usage]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, table: Table) -> "Survey":
        foreign = int(table.foreign.sum())
        survey = cls(len(table.foreign) - foreign, foreign)
        group, groups = table.column * 4 + table.kind, len(table.keys) * 4
        records = np.bincount(group, minlength=groups)
        rows = slice(None) if table.most.all() else table.most > 0
        group, counts = group[rows], table.most[rows]
        fewest, most = np.full(groups, Usage().fewest), np.zeros(groups, np.int64)
        np.minimum.at(fewest, group, table.fewest[rows])
        np.maximum.at(most, group, counts)
        divisor = most.copy()
        if (varies := fewest < most).any():
            np.gcd.at(divisor, group[varies[group]], counts[varies[group]])
        usages = np.stack([records, np.bincount(group, minlength=groups), fewest, most, divisor], axis=1)
        for used in np.flatnonzero(records).tolist():
            survey.features.setdefault(table.keys[used // 4], {})[used % 4] = Usage(*usages[used].tolist())
        return survey

    @classmethod
    def total(cls, surveys: Iterable["Survey"]) -> "Survey":
        total = cls()
        for survey in surveys:
            total.add(survey)
        return total

    def add(self, other: "Survey") -> None:
        self.records += other.records
        self.foreign += other.foreign
        for key, kinds in other.features.items():
            own = self.features.setdefault(key, {})
            for kind, usage in kinds.items():
                own[kind] = own[kind].merged(usage) if kind in own else usage
        if len(self.features) > MAX_FEATURES:
            raise DataError(
                f"The records use more than {MAX_FEATURES:,} feature names, which is the limit. "
                "Store sparse data as lists of indices and values."
            )

    @property
    def names(self) -> list[str]:
        return sorted({name for name, _ in self.features})

    def is_list(self, name: str) -> bool:
        return (name, True) in self.features

    def has(self, name: str) -> bool:
        return self.is_list(name) or (name, False) in self.features

    def missing(self, name: str) -> int:
        """How many records give it no value of any kind."""
        return self.records - sum(usage.filled for usage in self.features.get((name, self.is_list(name)), {}).values())

    def main_usage(self, name: str) -> tuple[int, Usage]:
        """The kind that most records use for a name. `UNSET` if none gives it one."""
        kinds = self.features.get((name, self.is_list(name)), {})
        typed = [(kind, usage) for kind, usage in sorted(kinds.items()) if kind != UNSET]
        return max(typed, key=lambda item: (item[1].filled, item[1].records), default=(UNSET, Usage()))

    def to_json(self) -> Any:
        rows = [[*key, kind, *usage] for key, kinds in self.features.items() for kind, usage in kinds.items()]
        return [self.records, self.foreign, rows]

    @classmethod
    def from_json(cls, value: Any) -> "Survey":
        survey = cls(value[0], value[1])
        for name, is_list, kind, *usage in value[2]:
            survey.features.setdefault((name, is_list), {})[kind] = Usage(*usage)
        return survey
