"""What storing numbers as floats does to them, and whether that is acceptable."""

import math
from collections.abc import Sequence

import numpy as np

_SHARE_OF_RANGE = 1e-4
FLOAT32_WHOLE, FLOAT64_WHOLE = 2**24, 2**53  # Up to these, they hold every whole number.
_KEEP = 'To keep the values, pass `float_dtype="float64"`.'
_KEEP_OR_ROUND = f'{_KEEP} To accept the rounding, pass `float_dtype="float32"`.'


def as_float64(numbers: np.ndarray, float_dtype: str | None) -> np.ndarray:
    """From integers, or from objects such as decimals, which may be beyond float64 too."""
    floats = numbers.astype(np.float64)
    is_suspect = (np.abs(floats) >= FLOAT64_WHOLE) | ((floats == 0) & (numbers != 0))
    for number, stored in zip(numbers[is_suspect].tolist(), floats[is_suspect].tolist(), strict=True):
        exact = number.item() if isinstance(number, np.generic) else number  # Python compares without rounding.
        if exact != stored and (float_dtype != "float32" or math.isinf(stored)):
            raise ValueError(
                f"even float64 would turn {exact} into {stored!r}. Give all values as integers, or as strings."
                + ' To accept rounding, pass `float_dtype="float32"`.' * math.isfinite(stored)
            )
    return floats


class Float32Rounding:
    """Judges all values of one feature together, so that the verdict does not depend on their chunks."""

    def __init__(self, is_accepted: bool) -> None:
        self._is_accepted = is_accepted
        # One record's values wait for `check`, since NumPy is slow on a few at a time.
        self._numbers: list[float] = []
        self._arrays: list[np.ndarray] = []
        self._low, self._high = math.inf, -math.inf
        self._largest_move, self._most_moved = 0.0, 0.0

    def add_numbers(self, numbers: Sequence[float]) -> None:
        self._numbers += numbers

    def add_array(self, array: np.ndarray) -> None:
        """The array must stay as it is until `check`."""
        self._arrays.append(array.ravel())

    def check(self) -> None:
        """Raises for a value that is wrong whatever else follows."""
        arrays = self._arrays + ([np.array(self._numbers, np.float64)] if self._numbers else [])
        self._numbers, self._arrays = [], []
        if not arrays:
            return
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        low, high = _bounds(values)
        if not math.isfinite(high - low):
            low, high = _bounds(values := values[np.isfinite(values)])
        self._low, self._high = min(self._low, low), max(self._high, high)
        if values.dtype.itemsize == 8 and values.size:
            self._check_rounded(values, max(-low, high))

    def _check_rounded(self, values: np.ndarray, magnitude: float) -> None:
        if math.isinf(_rounded(magnitude)):
            value = values[np.abs(values).argmax()]
            raise ValueError(f"float32 cannot hold {value}. {_KEEP}")
        if self._is_accepted:
            return
        stored = values.astype(np.float32)
        moves = np.abs(stored - values)
        is_lost = stored == 0
        if magnitude > FLOAT32_WHOLE:
            is_lost |= values == np.rint(values)
        if (is_lost := is_lost & (moves > 0)).any():
            value = values[is_lost.argmax()]
            raise ValueError(f"float32 would turn {value} into {_rounded(value)}. {_KEEP_OR_ROUND}")
        if moves[place := moves.argmax()] > self._largest_move:
            self._largest_move, self._most_moved = float(moves[place]), float(values[place])

    def finish(self) -> None:
        """Raises if rounding blurs the differences between the values. A constant has none to blur."""
        self.check()
        if self._low < self._high and self._largest_move > _SHARE_OF_RANGE * (self._high - self._low):
            raise ValueError(
                f"float32 would turn {self._most_moved} into {_rounded(self._most_moved)}, which moves it by over a "
                f"ten-thousandth of the range from {self._low} to {self._high}. {_KEEP_OR_ROUND}"
            )


def _bounds(values: np.ndarray) -> tuple[float, float]:
    return float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))


def _rounded(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))
