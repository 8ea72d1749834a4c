"""Keeps a loader's columns for `cache=`, and gathers rows of them.

Narrow columns share the rows of one array, so that a record costs one memory access. A ragged or string column is its
values, with an array of offsets for each level of nesting.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_dsops.arrays.pictures import Columns
from keras_dsops.arrays.ragged import Ragged, bytes_of
from keras_dsops.arrays.stretches import stretches_in
from keras_dsops.loader.cache import Parts
from keras_dsops.loader.cached_columns import CachedColumns
from keras_dsops.loader.description import FilesDescription
from keras_dsops.loader.row_plans import RowPlan
from keras_dsops.plan.blocks import ranges_of
from keras_dsops.plan.stretches import START
from keras_dsops.schema.dtypes import STRING

_WIDEST_SHARED_BYTES = 64
_SHARED = "shared"


@dataclasses.dataclass(frozen=True)
class _Form:
    """A column has `levels` of ragged rows, and within them values of this dtype and shape."""

    array: str
    levels: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: str, column: Any, levels: int = 0) -> "_Form":
        if isinstance(column, Ragged):
            return cls.of(array, column.values, levels + 1)
        return cls(array, levels, column.dtype, column.shape[1:])

    @property
    def row_dtype(self) -> np.dtype:
        return np.dtype((self.dtype, self.shape))

    @property
    def is_narrow(self) -> bool:
        return not self.levels and self.dtype != STRING and self.row_dtype.itemsize <= _WIDEST_SHARED_BYTES


class ArrayCache(CachedColumns):
    """`read` gives the columns of all records, in file order. `sample` has those of any records."""

    def __init__(self, description: FilesDescription, sample: Columns, read: Callable[[], Iterator[Columns]]) -> None:
        forms = {name: _Form.of(f"column{number}", sample[name]) for number, name in enumerate(sorted(sample))}
        self._narrow = {name: form for name, form in forms.items() if form.is_narrow}
        self._others = {name: form for name, form in forms.items() if not form.is_narrow}
        self._shared = np.dtype([(form.array, form.row_dtype) for form in self._narrow.values()], align=True)

        def chunks() -> Iterator[tuple[int, Parts]]:
            ends: dict[str, int] = {}
            return ((len(next(iter(columns.values()))), self._parts(columns, ends)) for columns in read())

        super().__init__(description, chunks, ["numpy", *sorted(sample)])
        for array in self.arrays.values():
            array.flags.writeable = False

    def _parts(self, columns: Columns, ends: dict[str, int]) -> Parts:
        """Values are bytes, so that any dtype can be stored."""
        if self._narrow:
            shared = np.zeros(len(columns[next(iter(self._narrow))]), self._shared)
            for name, form in self._narrow.items():
                shared[form.array] = columns[name]
            yield _SHARED, bytes_of(shared)
        for name, form in self._others.items():
            values, level = columns[name], 0
            while isinstance(values, Ragged) or values.dtype == STRING:
                lists = values if isinstance(values, Ragged) else Ragged.of_bytes(values.ravel())
                offsets = ends.get(array := f"{form.array}-offsets{level}", 0) + np.append(0, np.cumsum(lists.lengths))
                yield array, offsets[array in ends :]
                values, level, ends[array] = lists.flat(), level + 1, int(offsets[-1])
            yield form.array, bytes_of(values)

    def gather(self, rows: np.ndarray, plan: RowPlan, widths: Mapping[str, int]) -> Columns:
        """Under `Slide`, `widths` has the lists of which only the stretch in `plan` is taken."""
        cuts = {name: functools.partial(stretches_in, rows=plan, width=width) for name, width in widths.items()}
        columns = {name: _rows_of(self.arrays, form, 0, rows, cuts.get(name)) for name, form in self._others.items()}
        columns |= {START: plan.starts} if widths else {}
        if self._narrow:
            shared = self.arrays[_SHARED].reshape(-1, self._shared.itemsize).take(rows, 0).view(self._shared)[:, 0]
            columns |= {name: shared[form.array].copy() for name, form in self._narrow.items()}
        return columns


def _rows_of(arrays: Mapping[str, np.ndarray], form: _Form, level: int, rows: np.ndarray, cut: Any = None) -> Any:
    """The innermost lists still lie in the cache, and are copied from there into their batch."""
    data, offsets = arrays[form.array], arrays.get(f"{form.array}-offsets{level}")
    if offsets is None:
        return data.view(form.dtype).reshape(-1, *form.shape).take(rows, 0)
    if level == form.levels:
        items = (rows[:, None] * (size := int(np.prod(form.shape))) + np.arange(size)).ravel()
        return _lists(data, offsets, items).as_bytes().reshape(-1, *form.shape)
    lists = cut(_lists(None, offsets, rows)) if cut else _lists(None, offsets, rows)
    if level == form.levels - 1 and form.dtype != STRING:
        return dataclasses.replace(lists, values=data.view(form.dtype).reshape(-1, *form.shape))
    return Ragged.of_lengths(_rows_of(arrays, form, level + 1, ranges_of(lists.starts, lists.lengths)), lists.lengths)


def _lists(values: Any, offsets: np.ndarray, rows: np.ndarray) -> Ragged:
    starts = offsets.take(rows)
    return Ragged(values, starts, offsets.take(rows + 1) - starts)
