"""How long each record's lists are, and the records whose lists do not fit."""

from collections.abc import Iterable, Sequence

import numpy as np

from keras_dsops.catalog.columns import Catalog, Part, length_key
from keras_dsops.catalog.exclusion import Faults, without_faults
from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.shards import Shard
from keras_dsops.features.base import Feature


class Lengths:
    """Of the features of one schema that are lists, in steps."""

    def __init__(self, catalog: Catalog, log: FaultLog) -> None:
        self._catalog, self._log = catalog, log

    def prepare(self, features: Iterable[Feature]) -> None:
        """Reads the files once for all of them."""
        self._catalog.prepare([length_key(feature) for feature in features])

    def of(self, feature: Feature, shards: Sequence[Shard], limit: int | None = None) -> np.ndarray:
        """For each record, up to `limit`, in the narrowest type that holds them."""
        parts = [np.zeros(0, np.uint8)]
        for part in self._parts([feature], shards):
            lengths = np.minimum(_lengths(feature, part), limit or 2**62)
            parts.append(lengths.astype(np.min_scalar_type(lengths.max())))
        return np.concatenate(parts)

    def agree(self, one: Feature, other: Feature, shards: Sequence[Shard]) -> bool:
        parts = self._parts([one, other], shards)
        return all(np.array_equal(_lengths(one, part), _lengths(other, part)) for part in parts)

    def without_longer(self, feature: Feature, limit: int, advice: str, shards: Sequence[Shard]) -> Sequence[Shard]:
        """A record with a longer list is an error, unless `Skip` allows it. `advice` follows its length."""
        if self._is_plainly_within(feature, limit):
            return shards

        def faults(part: Part) -> Iterable[tuple[int, str]]:
            lengths = _lengths(feature, part)
            for row in np.flatnonzero(lengths > limit).tolist():
                yield row, f"feature {feature.name!r} has length {lengths[row]:,}, {advice}"

        return self._without(faults, [feature], shards)

    def without_disagreement(
        self, one: Feature, other: Feature, advice: str, shards: Sequence[Shard]
    ) -> Sequence[Shard]:
        def faults(part: Part) -> Iterable[tuple[int, str]]:
            own, theirs = _lengths(one, part), _lengths(other, part)
            for row in np.flatnonzero(own != theirs).tolist():
                found = f"feature {one.name!r} has length {own[row]:,} and {other.name!r} {theirs[row]:,}"
                yield row, f"{found}, but {advice}"

        return self._without(faults, [one, other], shards)

    def _is_plainly_within(self, feature: Feature, limit: int) -> bool:
        """The survey has the most values that any record holds, though not the most steps of a feature list."""
        key, rule = length_key(feature), feature.list_length
        if key.is_list or key.measure != "count" or rule is None:
            return False
        return self._catalog.evidence.survey.main_usage(key.name)[1].most <= limit * rule.unit

    def _parts(self, features: Sequence[Feature], shards: Sequence[Shard]) -> Iterable[Part]:
        keys = [length_key(feature) for feature in features]
        return (part for shard in shards for part in self._catalog.parts(shard, keys))

    def _without(self, faults: Faults, features: Sequence[Feature], shards: Sequence[Shard]) -> Sequence[Shard]:
        return without_faults(self._catalog, self._log, list(map(length_key, features)), faults, shards)


def _lengths(feature: Feature, part: Part) -> np.ndarray:
    return feature.lengths_in(part.values(length_key(feature)))
