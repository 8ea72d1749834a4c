"""How often each value comes."""

import collections
from typing import Any

import numpy as np

MOST_DISTINCT = 10_000

_PERCENTILES = (0, 50, 90, 99, 100)


class Tally:
    """Exact for up to `MOST_DISTINCT` values.

    Beyond that it is Misra and Gries's summary: each count is too low by at most a `MOST_DISTINCT`th of the total, and
    so no value that is commoner than that is lost.
    """

    def __init__(self) -> None:
        self.values: np.ndarray = np.zeros(0, object)
        self.counts = np.zeros(0, np.int64)
        self.is_exact = True

    def add(self, values: np.ndarray | list[Any]) -> None:
        if isinstance(values, list):
            counter = collections.Counter(values)
            counter.update(dict(zip(self.values, self.counts.tolist(), strict=True)))
            self.values, self.counts = np.fromiter(counter, object), np.fromiter(counter.values(), np.int64)
        else:
            new, counts = np.unique(values, return_counts=True)
            self.values, places = np.unique(np.append(self.values.astype(new.dtype), new), return_inverse=True)
            self.counts = np.bincount(places, np.append(self.counts, counts)).astype(np.int64)
        if len(self.counts) > MOST_DISTINCT:
            rest = self.counts - np.partition(self.counts, -MOST_DISTINCT - 1)[-MOST_DISTINCT - 1]
            self.values, self.counts, self.is_exact = self.values[rest > 0], rest[rest > 0], False

    @property
    def distinct(self) -> int | None:
        """`None` if there are too many to count."""
        return len(self.values) if self.is_exact else None

    def commonest(self, limit: int | None = None) -> list[tuple[Any, int]]:
        order = np.argsort(-self.counts, kind="stable")[:limit]
        return list(zip(self.values[order].tolist(), self.counts[order].tolist(), strict=True))


class Sizes:
    """Exact at any scale: `n` different sizes take records of at least `n * n / 2` values."""

    def __init__(self) -> None:
        self.counts = collections.Counter[int]()

    def add(self, sizes: Any) -> None:
        self.counts.update(dict(zip(*(part.tolist() for part in np.unique(sizes, return_counts=True)), strict=True)))

    def percentile(self, percent: int) -> int:
        """The least size that this share of all does not exceed."""
        sizes = sorted(self.counts)
        up_to = np.cumsum([self.counts[size] for size in sizes])
        return sizes[np.searchsorted(up_to * 100, up_to[-1] * percent)]

    @property
    def varies(self) -> bool:
        return len(self.counts) > 1

    def report(self) -> dict[str, int] | None:
        return {str(percent): self.percentile(percent) for percent in _PERCENTILES} if self.counts else None
