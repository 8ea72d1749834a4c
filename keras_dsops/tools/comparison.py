"""What differs between two data sets, such as a test set and the training set."""

import itertools
import math
from collections.abc import Iterator

from keras_dsops.catalog.tallies import MOST_DISTINCT, Sizes
from keras_dsops.messages import listing, text_of
from keras_dsops.tools.feature_stats import Stats, Summary

_MOST_INTEGER_CATEGORIES = 100
# A difference is listed if it is this large, and for shares and means, also more than chance would give.
_SHARE = 0.05
_DEVIATIONS = 0.25
_SPANS = 0.5
_SIZE_RATIO = 1.5
_NARROWER, _ENOUGH_RECORDS = 10, 100
_STANDARD_ERRORS = 4


def differences(stats: Stats, reference: Stats) -> list[dict[str, str]]:
    own, theirs = stats.features, reference.features
    found = []
    for name in sorted({*own, *theirs}):
        if name not in own or name not in theirs:
            changes = [("feature", "only here" if name in own else "only there")]
        elif own[name].dtype != theirs[name].dtype:
            changes = [("type", f"{own[name].dtype} here, {theirs[name].dtype} there")]
        else:
            gaps = [(each.feature_counts.missing(name), each.feature_counts.records) for each in (stats, reference)]
            changes = [*_shares("missing", *gaps), *_of_values(own[name], theirs[name])]
        names = [getattr(each.stored.get(name), "names", None) for each in (stats, reference)]
        if names[0] and names[1] and names[0] != names[1]:
            changes.append(("class numbers", f"{listing(names[0], 5)} here, {listing(names[1], 5)} there"))
        found += [{"feature": name, "kind": kind, "detail": detail} for kind, detail in changes]
    return found


def _of_values(own: Summary, theirs: Summary) -> Iterator[tuple[str, str]]:
    yield from _sizes("length", own.lengths, theirs.lengths)
    if own.is_image and theirs.is_image:
        yield from _sizes("height", own.heights, theirs.heights)
        yield from _sizes("width", own.widths, theirs.widths)
    if theirs.is_categorical(MOST_DISTINCT if theirs.dtype == "string" else _MOST_INTEGER_CATEGORIES):
        known = set(theirs.tally.values.tolist())
        if unseen := {value: count for value, count in own.tally.commonest() if value not in known}:
            values = listing([text_of(value) if isinstance(value, bytes) else value for value in unseen], 5)
            share = sum(unseen.values()) / (own.string_sizes.counts.total() or own.numbers.count or 1)
            yield (
                "unseen values",
                f"{values}, in {'at least ' * (not own.tally.is_exact)}{100 * share:.3g}% of all here",
            )
        elif not own.tally.is_exact:
            yield "unseen values", f"over {MOST_DISTINCT:,} values here, {len(known):,} there"
        yield from itertools.islice(_category_shares(own, theirs), 1)
    here, there = own.numbers, theirs.numbers
    if own.dtype != "string":
        yield from _shares("NaN", *((each.nan, each.count + each.nan + each.infinite) for each in (here, there)))
    if here.count and there.count:
        margin = _SPANS * (there.high - there.low)
        if here.low < there.low - margin or here.high > there.high + margin:
            yield "range", f"{here.low:.6g} to {here.high:.6g} here, {there.low:.6g} to {there.high:.6g} there"
        chance = _STANDARD_ERRORS * math.sqrt(here.variance / own.records + there.variance / theirs.records)
        if abs(here.mean - there.mean) > max(_DEVIATIONS * math.sqrt(there.variance), chance, 1e-9 * abs(there.mean)):
            yield "mean", f"{here.mean:.6g} here, {there.mean:.6g} there"
        if min(own.records, theirs.records) >= _ENOUGH_RECORDS and here.variance * _NARROWER**2 < there.variance:
            yield "spread", f"a deviation of {here.variance**0.5:.3g} here, {there.variance**0.5:.3g} there"


def _category_shares(own: Summary, theirs: Summary) -> Iterator[tuple[str, str]]:
    """Of the values that the reference has, the one that has moved most comes first."""
    here, there = dict(own.tally.commonest()), dict(theirs.tally.commonest())
    totals = sum(here.values()), sum(there.values())
    if not (own.tally.is_exact and here):
        return
    for value in sorted(there, key=lambda value: -abs(here.get(value, 0) / totals[0] - there[value] / totals[1])):
        shown = text_of(value) if isinstance(value, bytes) else value
        for kind, detail in _shares("shares", (here.get(value, 0), totals[0]), (there[value], totals[1])):
            yield kind, f"{shown!r} is {detail}"


def _shares(kind: str, own: tuple[int, int], theirs: tuple[int, int]) -> Iterator[tuple[str, str]]:
    """Each is a count and a total. One case where there was none matters, since nothing there expects it."""
    here, there, both = own[0] / own[1], theirs[0] / theirs[1], (own[0] + theirs[0]) / (own[1] + theirs[1])
    chance = _STANDARD_ERRORS * math.sqrt(both * (1 - both) * (1 / own[1] + 1 / theirs[1]))
    if (here and not there) or abs(here - there) > max(_SHARE, chance):
        yield kind, f"{100 * here:.3g}% here, {100 * there:.3g}% there"


def _sizes(kind: str, own: Sizes, theirs: Sizes) -> Iterator[tuple[str, str]]:
    if not (own.counts and theirs.counts):
        return
    medians = sorted(each.percentile(50) for each in (own, theirs))
    is_shifted = medians[1] > _SIZE_RATIO * medians[0] + 1
    if is_shifted if theirs.varies else own.counts.keys() != theirs.counts.keys():
        yield kind, f"{_spread(own)} here, {_spread(theirs)} there"


def _spread(sizes: Sizes) -> str:
    low, median, high = map(sizes.percentile, (0, 50, 100))
    return f"{low:,} to {high:,} (median {median:,})" if sizes.varies else f"{low:,}"
