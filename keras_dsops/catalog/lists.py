"""The lengths of records' lists, the records whose lists do not fit, and the base of the ways of batching."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from keras_dsops.catalog.columns import Catalog, ShardPart, length_key
from keras_dsops.catalog.faults import FaultLog, without_faults
from keras_dsops.catalog.results import Arrays, Remember, remembered
from keras_dsops.catalog.shards import Shard
from keras_dsops.messages import listing
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema, features_of
from keras_dsops.schema.tensor import Tensor


class Lengths:
    """How many steps the lists of each record in indexed files have."""

    def __init__(self, catalog: Catalog, log: FaultLog) -> None:
        self.catalog, self._log = catalog, log

    def lengths(self, feature: Feature, shards: Sequence[Shard], limit: int | None = None) -> np.ndarray:
        """For each record, up to `limit`, in the narrowest type that holds them."""

        def gathered() -> Arrays:
            parts = [np.zeros(0, np.uint8)]
            for part in self.catalog.parts(shards, [length_key(feature)]):
                lengths = np.minimum(_lengths(feature, part), limit or 2**62)
                parts.append(lengths.astype(np.min_scalar_type(lengths.max())))
            return [np.concatenate(parts)]

        return remembered(shards, ["lengths", _name_of(feature), limit], gathered)[0]

    def agree(self, one: Feature, other: Feature, shards: Sequence[Shard]) -> bool:
        def compared() -> Arrays:
            parts = self.catalog.parts(shards, [length_key(one), length_key(other)])
            return [np.array([all(np.array_equal(_lengths(one, part), _lengths(other, part)) for part in parts)])]

        return bool(remembered(shards, ["agree", _name_of(one), _name_of(other)], compared)[0][0])

    def memory_for(self, features: Sequence[Feature], shards: Sequence[Shard]) -> Remember:
        """For what follows from the lengths of these features, and from the name that it is given."""
        return lambda name, compute: remembered(shards, [name, *map(_name_of, features)], compute)

    def without_longer(self, feature: Feature, limit: int, advice: str, shards: Sequence[Shard]) -> Sequence[Shard]:
        """A record with a longer list is an error, unless `Skip` allows it. `advice` follows its length."""
        if self._is_plainly_within(feature, limit):
            return shards

        def faults(part: ShardPart) -> Iterable[tuple[int, str]]:
            lengths = _lengths(feature, part)
            for row in np.flatnonzero(lengths > limit).tolist():
                yield row, f"feature {feature.name!r} has length {lengths[row]:,}, {advice}"

        return without_faults(self.catalog, self._log, [length_key(feature)], faults, shards)

    def without_disagreement(
        self, features: Sequence[Feature], advice: Callable[[str], str], shards: Sequence[Shard]
    ) -> Sequence[Shard]:
        """Each list must be as long as the first. `advice` gets the name of one that is not."""
        for other in features[1:]:
            shards = self._without_unequal(features[0], other, advice(other.name), shards)
        return shards

    def _without_unequal(self, one: Feature, other: Feature, advice: str, shards: Sequence[Shard]) -> Sequence[Shard]:
        if self.agree(one, other, shards):
            return shards

        def faults(part: ShardPart) -> Iterable[tuple[int, str]]:
            own, theirs = _lengths(one, part), _lengths(other, part)
            for row in np.flatnonzero(own != theirs).tolist():
                found = f"feature {one.name!r} has length {own[row]:,} and {other.name!r} {theirs[row]:,}"
                yield row, f"{found}, but {advice}"

        return without_faults(self.catalog, self._log, [length_key(one), length_key(other)], faults, shards)

    def _is_plainly_within(self, feature: Feature, limit: int) -> bool:
        """The counts have the most values that any record holds, though not the most steps of a feature list."""
        key, rule = length_key(feature), feature.list_length
        if key.is_list or key.measure != "count" or rule is None:
            return False
        return self.catalog.inference.feature_counts.main_usage(key.name)[1].most <= limit * rule.unit


def _name_of(feature: Feature) -> Any:
    """All that its lengths follow from."""
    return length_key(feature), feature.list_length and feature.list_length.unit


def _lengths(feature: Feature, part: ShardPart) -> np.ndarray:
    return feature.lengths_in(part.values(length_key(feature)))


class RecordLists(Lengths):
    """The features of one schema, grouped as a way of batching sees them.

    Attributes:
        named: Those that `batching` names.
        all: Those, and then the others.
        varying_others: The others whose lengths vary, and can be told without decoding.
        singles: The features that are no lists.
        window_bytes: What the memory budget allows. A service's plan has smaller windows, but must make the same rows.
    """

    def __init__(
        self, catalog: Catalog, log: FaultLog, schema: Schema, batching: "Batching | None", window_bytes: int
    ) -> None:
        super().__init__(catalog, log)
        self._batching, self.window_bytes = batching, window_bytes
        stored = {each.name: each for each in features_of(schema) if not each.is_derived}
        self.named = [_as_bytes_if_single(stored.pop(name)) for name in names_of_lists(batching)]
        others = [each for each in stored.values() if each.list_length]
        self.all = [*self.named, *others]
        self.varying_others = [each for each in others if is_countable(each) and not each.is_dense]
        self.singles = [each for each in stored.values() if not each.list_length]
        if batching:  # The files are read once for all of them.
            catalog.prepare(list(map(length_key, batching.measured(self))))

    def fitting(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        """Without the records whose lists are too long for their `Padded`, or do not suit `batching`."""
        for feature in self.all:
            spec = feature.spec
            if isinstance(spec, Padded) and spec.length and not spec.truncate and is_countable(feature):
                fix = f"raise that, or keep the start of longer lists with `Padded({spec.length}, truncate=True)`"
                shards = self.without_longer(feature, spec.length, f"but may have {spec.length:,}; {fix}", shards)
        return self._batching.fitting(self, shards) if self._batching else shards


@dataclasses.dataclass(frozen=True)
class Batching(abc.ABC):
    """A way of batching lists of varying length, for the argument `batching`. `by` names the lists that decide it."""

    by: str | Sequence[str]
    packs_records: ClassVar[bool] = False  # Whether a row may hold several records, or a part of one.
    cuts_records: ClassVar[bool] = False  # Whether each record gives several rows, of which it is in each alone.

    def __post_init__(self) -> None:
        if not isinstance(self.by, str):
            object.__setattr__(self, "by", checked_names("by", self.by))

    @abc.abstractmethod
    def measured(self, lists: RecordLists) -> list[Feature]:
        """The lists whose lengths it needs. It raises if it has no place for some feature."""

    def with_companions(self, lists: RecordLists, shards: Sequence[Shard]) -> "Batching":
        """Itself, with any further lists in `by` that it needs to be read as lists of any length."""
        return self

    @abc.abstractmethod
    def fitting(self, lists: RecordLists, shards: Sequence[Shard]) -> Sequence[Shard]:
        """Without the records that it has no room for."""

    @abc.abstractmethod
    def planned(self, lists: RecordLists, shards: Sequence[Shard], plan: EpochPlan) -> EpochPlan:
        """The plan of these records, in its batches."""


def checked_names(argument: str, names: Any) -> tuple[str, ...]:
    own = [names] if isinstance(names, str) else names
    if not (isinstance(own, list | tuple) and own and all(isinstance(name, str) for name in own)):
        raise TypeError(f"`{argument}` must be the name of a feature, or a list of names. Received: {names!r}")
    return tuple(own)


def names_of_lists(batching: Batching | None) -> list[str]:
    by = () if batching is None else batching.by
    return [by] if isinstance(by, str) else list(dict.fromkeys(by))


def _as_bytes_if_single(feature: Feature) -> Feature:
    return feature if feature.list_length else feature_of(feature.name, Tensor("uint8", (None,), "raw"))


def is_countable(feature: Feature) -> bool:
    return bool(feature.list_length and feature.list_length.key)


def least_limit(features: Sequence[Feature]) -> int | None:
    """The length that they are truncated to, if any is."""
    specs = (each.spec for each in features)
    return min((spec.length for spec in specs if isinstance(spec, Padded) and spec.truncate), default=None)


def check_cut_alike(features: Sequence[Feature]) -> None:
    """For lists whose values lie side by side. Batching cuts them all at their end, which `"pre"` does not."""
    parts = {each.name: each.spec.kept if isinstance(each.spec, Padded) else slice(None) for each in features}
    for name, kept in parts.items():
        if kept.start and (others := [other for other in parts if parts[other] != kept]):
            raise ValueError(
                f"{name!r} keeps its last values, so {listing(others)} would no longer lie beside them. Give each the "
                f'spec `Padded({-kept.start}, truncate="pre")`.'
            )


def how_to_truncate(feature: Feature, length: int) -> str:
    return f"keep the start of longer lists with `features={{{feature.name!r}: Padded({length}, truncate=True)}}`"
