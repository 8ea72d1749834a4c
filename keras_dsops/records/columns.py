"""Reads chosen features of checked records straight into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_dsops.kernels import layouts
from keras_dsops.messages import DataError
from keras_dsops.records.names import NameTable
from keras_dsops.records.wire import Records
from keras_dsops.storage.buffers import ALIGNMENT, Buffers, aligned_bytes

_SPARE_CHUNKS = 8


class Wanted(NamedTuple):
    """Context features of one kind, each of `size` numbers; or with no `size`, one feature of any number of values.

    `defaults` has the values for each name that a record may lack.
    """

    names: Sequence[str]
    kind: int
    size: int | None = None
    defaults: Mapping[str, Sequence[float]] = {}


class Lists(NamedTuple):
    """Record `i` has `values[splits[i] : splits[i + 1]]`. A string is a row of two: where it begins and ends."""

    values: np.ndarray
    splits: np.ndarray


class ColumnReader:
    """It may be used by several threads at once."""

    def __init__(self, wanted: Sequence[Wanted]) -> None:
        features = [(name, each) for each in wanted for name in each.names]
        self._wanted, self._table = wanted, NameTable([name for name, _ in features])
        self._buffers = Buffers(_SPARE_CHUNKS)
        self._layout = np.zeros(len(features) + 1, layouts.WANTED)
        self._layout["default"] = self._layout["done_for"] = -1
        defaults: list[Any] = []
        for row, (name, each) in zip(self._layout[1:], features, strict=True):
            row["kind"], row["size"] = each.kind, each.size or 0
            if (default := each.defaults.get(name)) is not None:
                row["default"] = len(defaults)
                defaults += (
                    np.array(default, np.float32).view(np.int32).tolist() if each.kind == layouts.FLOAT else default
                )
        self._defaults = np.array(defaults, np.int64)
        self._item_bytes = np.array([4 if each.size and each.kind == layouts.FLOAT else 8 for _, each in features])
        self._record_bytes = self._item_bytes * [each.size or 3 for _, each in features]

    def read(self, records: Records) -> list[np.ndarray | Lists]:
        """For features of fixed size, a matrix with a row for each. If there are several, a row ends in unused values.

        All values are aligned, so TensorFlow takes them as they are.
        """
        from keras_dsops.kernels import parser

        sizes = self._record_bytes * len(records.starts)
        # An odd number of cache lines each, so that the columns do not all compete for the same few places there.
        rooms = (sizes // ALIGNMENT + 1 | 1) * ALIGNMENT
        begins, layout, table = np.cumsum(rooms) - rooms, self._layout.copy(), self._table
        layout["output"][1:] = begins // self._item_bytes
        out = self._buffers.lend(int(rooms.sum()))
        misfit = parser.read_features(
            *(records.data, records.starts, records.lengths, table.names.copy(), table.spellings, table.slots),
            *(layout, self._defaults, out.view(np.int64), out.view(np.int32)),
        )
        if misfit >= 0:
            raise DataError("A record does not fit the schema, although it did when its file was checked.")
        columns: list[np.ndarray | Lists] = []
        first = 0
        for each in self._wanted:
            count = len(each.names)
            part = out[begins[first] :][: count * rooms[first] if count > 1 else sizes[first]]
            if each.size:
                columns.append(part.view(_dtype(each.kind)).reshape(count, -1))
            else:
                columns.append(_read_lists(records.data, each.kind, part.view(np.int64).reshape(-1, 3)))
            first += count
        return columns


def _dtype(kind: int) -> np.dtype:
    return np.dtype(np.float32 if kind == layouts.FLOAT else np.int64)


def _read_lists(data: np.ndarray, kind: int, noted: np.ndarray) -> Lists:
    from keras_dsops.kernels import parser

    splits = np.append(0, np.cumsum(noted[:, 2]))
    items = int(splits[-1]) * (2 if kind == layouts.BYTES else 1)
    out = aligned_bytes(items * 8 if kind != layouts.FLOAT else (items + items % 2) * 4)
    parser.read_lists(data, kind, noted, out.view(np.int64), out.view(np.int32))
    values = out.view(_dtype(kind))[:items]
    return Lists(values.reshape(-1, 2) if kind == layouts.BYTES else values, splits)
