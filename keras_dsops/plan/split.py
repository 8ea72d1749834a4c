"""The sides of a validation split. Users compare runs by them, and saved positions rely on them."""

import dataclasses

import numpy as np

from keras_dsops.plan import hashing


@dataclasses.dataclass(frozen=True)
class FractionSide:
    """Each period of about `1 / fraction` records gives one, at random, to validation.

    So the parts are even over sorted data, do not lock on to periodic labels, and need no record count.
    """

    fraction: float
    subset: str

    @property
    def amount(self) -> float:
        return self.fraction

    def keeps_groups(self, keys: np.ndarray) -> np.ndarray:
        return (_lots(keys) < self.fraction) == (self.subset == "validation")

    def keeps(self, file_key: int | str, first: int, count: int) -> np.ndarray:
        seed = hashing.derive("split", file_key)
        # The smaller part is the one drawn. Periods start at a random phase, which is fair to tiny files.
        share = min(self.fraction, 1 - self.fraction)
        start = first + seed % 2**20
        periods = np.arange(int(start * share) - 1, int((start + count) * share) + 3)
        bounds = np.ceil(periods / share).astype(np.int64)
        drawn = bounds[:-1] + (hashing.uniform(seed, periods[:-1] + 1) * np.diff(bounds)).astype(np.int64) - start
        mask = np.zeros(count, bool)
        mask[drawn[(drawn >= 0) & (drawn < count)]] = True
        return mask if (self.subset == "validation") == (self.fraction <= 0.5) else ~mask


@dataclasses.dataclass(frozen=True)
class FoldSide:
    """Each period of `folds` records gives one to each fold, starting from a random one."""

    fold: int
    folds: int
    subset: str

    @property
    def amount(self) -> list[int]:
        return [self.fold, self.folds]

    def keeps_groups(self, keys: np.ndarray) -> np.ndarray:
        return ((_lots(keys) * self.folds).astype(np.int64) == self.fold) == (self.subset == "validation")

    def keeps(self, file_key: int | str, first: int, count: int) -> np.ndarray:
        numbers = np.arange(first, first + count)
        turns = hashing.uniform(hashing.derive("folds", file_key), numbers // self.folds) * self.folds
        return ((numbers + turns.astype(np.int64)) % self.folds == self.fold) == (self.subset == "validation")


# `keeps` goes by a file's key and the numbers of its records, and `keeps_groups` by a 64-bit key for each record.
Side = FractionSide | FoldSide


def _lots(keys: np.ndarray) -> np.ndarray:
    return hashing.uniform(hashing.derive("groups"), keys)
