"""What `Bucket` and `Pack` have in common: a say in the order of rows, and in how records are laid into them."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Arrangement(NamedTuple):
    """How the records in a window's `order` become batches of rows. It is made in NumPy, and read in the graph.

    Attributes:
        batches: For each batch, and then for the end: its first entry of `order`, its first row, and its width.
        row_starts: Where each row starts in `pieces`, and then where the last one ends.
        pieces: The parts of lists that fill the rows: an entry of `order`, the values to skip, the values to take, and
            1 if the list goes on after them. With no pieces, each record has a row to itself.
    """

    batches: Any
    row_starts: Any
    pieces: Any


NO_ARRANGEMENT = Arrangement(np.zeros((0, 3), np.int32), np.zeros(0, np.int32), np.zeros((0, 4), np.int32))


class Arranger(abc.ABC):
    """`limits` has the lists that share its widths, each with the length that it is truncated to, if any."""

    limits: Mapping[str, int | None]

    def applied_to(self, plan: Any) -> Any:
        """An `EpochPlan` that uses it."""
        return dataclasses.replace(plan, arranger=self)

    def reordered(self, window: Any, seed: int) -> np.ndarray:
        """Another `order` for a `Window` that has been shuffled. The sources of a mix give the same seed and steps."""
        return window.order

    @abc.abstractmethod
    def arranged(self, own: Any, whole: Any) -> Any:
        """The `Window` to read, with its arrangement. `own` is one worker's remaining rows of the window `whole`."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """All about it that decides the batches, as JSON."""

    @abc.abstractmethod
    def describe(self) -> str:
        """For people."""
