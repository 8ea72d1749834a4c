"""The validation split, as a function of a file's name and a record's number."""

import dataclasses

import numpy as np

from keras_dsops.plan import hashing


@dataclasses.dataclass(frozen=True)
class Split:
    """Each stretch of about `1 / fraction` records gives one, at random, to validation.

    So the parts are even over sorted data, do not lock on to periodic labels, and need no record count.
    """

    fraction: float
    subset: str

    def keeps(self, file_name: str, first: int, count: int) -> np.ndarray:
        seed = hashing.derive("split", file_name)
        # The smaller part is the one drawn. Stretches start at a random phase, which is fair to tiny files.
        share = min(self.fraction, 1 - self.fraction)
        start = first + seed % 2**20
        stretches = np.arange(int(start * share) - 1, int((start + count) * share) + 3)
        bounds = np.ceil(stretches / share).astype(np.int64)
        drawn = bounds[:-1] + (hashing.uniform(seed, stretches[:-1] + 1) * np.diff(bounds)).astype(np.int64) - start
        mask = np.zeros(count, bool)
        mask[drawn[(drawn >= 0) & (drawn < count)]] = True
        return mask if (self.subset == "validation") == (self.fraction <= 0.5) else ~mask
