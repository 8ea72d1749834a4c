"""`Padded`, `Bucket` and `Pack`: from the lengths of lists to the records that fit, and to a plan's arranger."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from keras_dsops.catalog.columns import Catalog, ShardPart, length_key
from keras_dsops.catalog.faults import FaultLog, without_faults
from keras_dsops.catalog.shards import Shard, describe_files
from keras_dsops.messages import DataError, listing, warn
from keras_dsops.options import Bucket, Pack, names_of_lists
from keras_dsops.plan.bucketing import Bucketing, best_widths
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.packing import Packing
from keras_dsops.plan.window import Arranger
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.schema import Schema, features_of

_GROUPS_A_WINDOW = 8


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
        for part in self._catalog.parts(shards, [length_key(feature)]):
            lengths = np.minimum(_lengths(feature, part), limit or 2**62)
            parts.append(lengths.astype(np.min_scalar_type(lengths.max())))
        return np.concatenate(parts)

    def agree(self, one: Feature, other: Feature, shards: Sequence[Shard]) -> bool:
        parts = self._catalog.parts(shards, [length_key(one), length_key(other)])
        return all(np.array_equal(_lengths(one, part), _lengths(other, part)) for part in parts)

    def without_longer(self, feature: Feature, limit: int, advice: str, shards: Sequence[Shard]) -> Sequence[Shard]:
        """A record with a longer list is an error, unless `Skip` allows it. `advice` follows its length."""
        if self._is_plainly_within(feature, limit):
            return shards

        def faults(part: ShardPart) -> Iterable[tuple[int, str]]:
            lengths = _lengths(feature, part)
            for row in np.flatnonzero(lengths > limit).tolist():
                yield row, f"feature {feature.name!r} has length {lengths[row]:,}, {advice}"

        return without_faults(self._catalog, self._log, [length_key(feature)], faults, shards)

    def without_disagreement(
        self, one: Feature, other: Feature, advice: str, shards: Sequence[Shard]
    ) -> Sequence[Shard]:
        def faults(part: ShardPart) -> Iterable[tuple[int, str]]:
            own, theirs = _lengths(one, part), _lengths(other, part)
            for row in np.flatnonzero(own != theirs).tolist():
                found = f"feature {one.name!r} has length {own[row]:,} and {other.name!r} {theirs[row]:,}"
                yield row, f"{found}, but {advice}"

        return without_faults(self._catalog, self._log, [length_key(one), length_key(other)], faults, shards)

    def _is_plainly_within(self, feature: Feature, limit: int) -> bool:
        """The counts have the most values that any record holds, though not the most steps of a feature list."""
        key, rule = length_key(feature), feature.list_length
        if key.is_list or key.measure != "count" or rule is None:
            return False
        return self._catalog.inference.feature_counts.main_usage(key.name)[1].most <= limit * rule.unit


def _lengths(feature: Feature, part: ShardPart) -> np.ndarray:
    return feature.lengths_in(part.values(length_key(feature)))


class ListPlanner:
    """The lists of one schema, in indexed files. `window_bytes` is what the memory budget allows."""

    def __init__(self, lengths: Lengths, schema: Schema, batching: Bucket | Pack | None, window_bytes: int) -> None:
        self._lengths, self._batching, self._window_bytes = lengths, batching, window_bytes
        stored = {each.name: each for each in features_of(schema) if not each.is_derived}
        self._named = [stored[name] for name in names_of_lists(batching)]
        others = [each for name, each in stored.items() if name not in names_of_lists(batching)]
        self._other_lists = [each for each in others if each.list_length]
        self._varying_others = [each for each in self._other_lists if _is_countable(each) and not each.is_dense]
        self._singles = [each for each in others if not each.list_length]
        if isinstance(batching, Pack):
            _refuse_unpackable(self._singles)
            lengths.prepare([*self._named, *self._other_lists])
        elif batching:
            lengths.prepare([*self._named, *self._varying_others])

    def fitting(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        """Without the records whose lists are too long, or cannot be packed side by side."""
        lists, batching, check = [*self._named, *self._other_lists], self._batching, self._lengths.without_longer
        for feature in lists:
            spec = feature.spec
            if isinstance(spec, Padded) and spec.length and not spec.truncate and _is_countable(feature):
                fix = f"raise that, or keep the start of longer lists with `Padded({spec.length}, truncate=True)`"
                shards = check(feature, spec.length, f"but may have {spec.length:,}; {fix}", shards)
        if isinstance(batching, Pack):
            for other in lists[1:]:
                advice = f"`Pack` needs them to agree; if {other.name!r} does not belong, leave it out of `inputs`"
                shards = self._lengths.without_disagreement(lists[0], other, advice, shards)
            if not batching.split and (_least_limit(lists) or math.inf) > batching.length:
                advice = (
                    f"but a row has room for {batching.length:,}; go on in another row with `Pack(..., split=True)`, "
                    f"or {_how_to_truncate(lists[0], batching.length)}"
                )
                shards = check(lists[0], batching.length, advice, shards)
        elif batching and isinstance(batching.widths, Sequence):
            widest = batching.widths[-1]
            for feature in (each for each in self._named if (_least_limit([each]) or math.inf) > widest):
                advice = f"but the last of `widths` is {widest:,}; add a larger, or {_how_to_truncate(feature, widest)}"
                shards = check(feature, widest, advice, shards)
        return shards

    def arranger(self, shards: Sequence[Shard], plan: EpochPlan) -> Arranger | None:
        if isinstance(self._batching, Pack):
            return self._packing(self._batching, shards, plan)
        return self._bucketing(self._batching, shards, plan) if self._batching else None

    def _packing(self, pack: Pack, shards: Sequence[Shard], plan: EpochPlan) -> Packing:
        lists = [*self._named, *self._other_lists]
        limit, name = _least_limit(lists), lists[0].name
        lengths = self._lengths.of(lists[0], shards, limit)
        if not (filled := np.count_nonzero(lengths)):
            raise DataError(
                f"Every list of {name!r} in {describe_files(shards)} is empty, so there is nothing to pack."
            )
        if self._singles and filled < len(lengths):
            warn(
                f"{len(lengths) - filled:,} records have an empty {name!r}, so their rows have no place for "
                f"{listing([each.name for each in self._singles])}. To leave them out, pass "
                f"`where=lambda f: f[{name + ':length'!r}] > 0`."
            )
        limits, value_bytes = {each.name: limit for each in lists}, sum(each.step_bytes for each in lists)
        group_bytes = self._window_bytes // _GROUPS_A_WINDOW
        return Packing(limits, plan.blocks, lengths, pack.length, pack.split, value_bytes, group_bytes)

    def _bucketing(self, bucket: Bucket, shards: Sequence[Shard], plan: EpochPlan) -> Bucketing:
        limits = {each.name: _least_limit([each]) for each in self._named}
        lengths = functools.reduce(np.maximum, (self._lengths.of(f, shards, limits[f.name]) for f in self._named))
        # Such as a tag for each token, which a loss needs to be as wide as the tokens.
        for other in self._varying_others:
            if leader := next((each for each in self._named if self._lengths.agree(each, other, shards)), None):
                limits[other.name] = limits[leader.name]
        if isinstance(bucket.widths, Sequence):
            return Bucketing.of(limits, plan.blocks, lengths, np.array(bucket.widths))
        starts, held = np.arange(0, len(lengths), plan.batch_spec.batch_size), lengths
        if not (plan.batch_spec.shuffle or plan.sample):  # Nothing is sorted, so it is whole batches that must fit.
            held = np.maximum.reduceat(lengths, starts)
        multiple = math.lcm(*(getattr(each.spec, "multiple", None) or 1 for each in self._named))
        return Bucketing.of(limits, plan.blocks, lengths, best_widths(held, bucket.widths, multiple))


def _is_countable(feature: Feature) -> bool:
    return bool(feature.list_length and feature.list_length.key)


def _least_limit(features: Sequence[Feature]) -> int | None:
    """The length that they are truncated to, if any is."""
    specs = (each.spec for each in features)
    return min(
        (spec.length for spec in specs if isinstance(spec, Padded) and spec.truncate and spec.length), default=None
    )


def _how_to_truncate(feature: Feature, length: int) -> str:
    return f"keep the start of longer lists with `features={{{feature.name!r}: Padded({length}, truncate=True)}}`"


def _refuse_unpackable(features: Sequence[Feature]) -> None:
    if names := [each.name for each in features if each.shape or not each.is_dense]:
        raise ValueError(
            f"`Pack` has no place for {listing(names)}: a row holds lists of one length, and beside them features with "
            "one value a record. Leave the others out with `inputs`, give a list the spec `Padded()`, or use `Bucket`."
        )
