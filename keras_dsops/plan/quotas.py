"""Whole numbers, turn after turn, that have given means and a fixed sum.

With means of 22.4 and 9.6, each turn is (22, 10) or (23, 9). A turn is an epoch for `sample`, and a step for `mix`.

Each party gets the whole part of its mean on every turn. For the rest, picture a sheet of `PERIOD` columns, with one
line for each extra that a turn has to give. The parties fill its cells in reading order, each in proportion to its
fraction. A turn takes one column, and each party gets an extra for its cell there.
"""

import numpy as np

PERIOD = 2**12
# Near the golden section of the period, so that neighbouring turns take columns that lie far apart.
_COLUMNS = np.arange(PERIOD) * 2531 % PERIOD


class Quotas:
    """`total` is what every turn adds up to: the sum of the means, rounded."""

    def __init__(self, means: np.ndarray) -> None:
        self._whole = np.floor(means).astype(np.int64)
        fractions = means - self._whole
        # A party that has only a fraction must get its turn too.
        extras = max(round(fractions.sum()), int(fractions[self._whole == 0].any()))
        self._edges = np.append(0, np.rint(np.cumsum(_scaled(fractions, extras)) * PERIOD)).astype(np.int64)
        self.total = int(self._whole.sum()) + extras

    def at(self, turns: int | np.ndarray) -> np.ndarray:
        """What each party gets, on the last axis."""
        columns = _COLUMNS[turns % PERIOD][..., None]
        return self._whole + np.diff(-((columns - self._edges) // PERIOD))

    def before(self, turn: int) -> np.ndarray:
        """What each party has got in all earlier turns."""
        periods, rest = divmod(turn, PERIOD)
        lines, columns = np.divmod(self._edges, PERIOD)
        cells = periods * self._edges + lines * rest + np.searchsorted(np.sort(_COLUMNS[:rest]), columns)
        return self._whole * turn + np.diff(cells)


def _scaled(fractions: np.ndarray, total: int) -> np.ndarray:
    """They add up to `total`, and still lie between 0 and 1."""
    if total < fractions.sum():
        return fractions * (total / fractions.sum())
    room = np.where(fractions > 0, 1 - fractions, 0)
    return fractions + room * ((total - fractions.sum()) / (room.sum() or 1))
