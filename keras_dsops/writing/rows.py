"""The forms of data that the writer takes, as tables, Examples, or one dict for each record."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import listing
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.writing.nesting import flat_columns, holds_dicts, unique, with_indexes
from keras_dsops.writing.unbatching import records_of


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns of one length, each an array or a list. A value that is masked, NaT or `None` is missing."""

    columns: dict[str, Any]
    length: int


def records_in(data: Any) -> tuple[Iterable[Any], int | None]:
    """Records, or `Table`s of them; and how many records there are, if that is known."""
    if isinstance(data, RecordDataset):
        return records_of(data), data.num_records
    if isinstance(data, tf.data.Dataset):
        length = int(data.cardinality())
        if length == tf.data.INFINITE_CARDINALITY:
            raise ValueError("`data` repeats for ever. Remove `.repeat()`, or add `.take(n)`.")
        return data, length if length >= 0 else None
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.Series) and (data.dtype != object or with_indexes({}, [data])):
        data = data.to_frame()  # Any other Series may hold records.
    if pandas and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise ValueError(f"`data` has several columns named {listing(data.columns[data.columns.duplicated()])}.")
        return _table_of(with_indexes(dict(data.items()), [data]))
    if isinstance(data, Mapping):
        columns = flat_columns(data)
        return _table_of(with_indexes(columns, columns.values()))
    if _is_table(data):
        return _records_in_tables([data]), None
    if isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be a dict of arrays, a DataFrame, an Arrow stream, a `tf.data.Dataset`, or an iterable of "
            f"dicts, DataFrames or Examples. Received: {type(data).__name__}"
            + ". Pass its `collect_batches()`."
            * hasattr(data, "collect_batches")
        )
    items = iter(data)
    first = list(itertools.islice(items, 1))
    if first and _is_table(first[0]):
        return _records_in_tables(itertools.chain(first, items)), None
    return itertools.chain(first, items), len(data) if isinstance(data, Sized) else None


def _is_table(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(data, pandas.DataFrame)) or _is_arrow(data)


def _is_arrow(data: Any) -> bool:
    """pandas offers Arrow streams too, but only if pyarrow is installed."""
    return hasattr(data, "__arrow_c_stream__") and not hasattr(data, "isna")


def _records_in_tables(tables: Iterable[Any]) -> Iterator[Any]:
    for are_arrow, group in itertools.groupby(tables, _is_arrow):
        if are_arrow:
            from keras_dsops.writing import arrow

            yield from (Table(columns, len(next(iter(columns.values()), ()))) for columns in arrow.batches_of(group))
        else:
            for table in group:
                yield from records_in(table)[0] if _is_table(table) else [table]


def _as_columns(name: str, column: Any) -> dict[str, Any]:
    """Python's values would lack the dtype and the nanoseconds of a column that Arrow holds."""
    if hasattr(column, "columns"):
        raise TypeError(f"Column {name!r} is a whole table. Pass a dict of its columns, such as `dict(frame.items())`.")
    is_in_pandas = hasattr(getattr(column, "dtype", None), "pyarrow_dtype")
    if is_in_pandas or _is_arrow(column) or hasattr(column, "__arrow_c_array__"):
        from keras_dsops.writing import arrow

        return arrow.columns_in(name, column.array.__arrow_array__() if is_in_pandas else column)
    return {name: _as_column(name, column)}


def _as_column(name: str, column: Any) -> Any:
    if hasattr(column, "isna"):
        if getattr(column.dtype, "tz", None):
            return column.to_numpy(f"M8[{column.dtype.unit}]")  # In UTC.
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype != object
        scalar = getattr(column.dtype, "numpy_dtype", np.dtype(object)).type
        if is_plain:
            return column.to_numpy()
        return [
            None if gap else scalar(v) if issubclass(scalar, np.number) else v
            for v, gap in zip(column, column.isna(), strict=True)
        ]
    if isinstance(column, tf.Tensor | tf.RaggedTensor):
        column = column.numpy()
    if isinstance(column, str | bytes) or not isinstance(column, Sized) or getattr(column, "ndim", 1) == 0:
        raise TypeError(f"Column {name!r} must have a value for each record. For one record, pass `[record]`.")
    return column


def _table_of(given: dict[Any, Any]) -> tuple[Iterable[Any], int]:
    columns = unique(part for name, column in flat_columns(given).items() for part in _as_columns(name, column).items())
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of `data` must have the same length. Received: {lengths}")
    length = max(lengths.values(), default=0)
    if all(map(_suits_a_table, columns, columns.values())):
        return [Table(columns, length)], length
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)), length


def _suits_a_table(name: str, column: Any) -> bool:
    """It must slice as a list does, and hold no dicts, whose keys would become further features."""
    is_masked_vector = type(column) is np.ma.MaskedArray and column.ndim == 1 and column.dtype.kind in "biuf"
    if is_masked_vector or (type(column) in (np.ndarray, np.memmap) and column.dtype != object):
        return True
    if type(column) not in (np.ndarray, list, tuple, range):
        return False
    may_hold_dicts = any(issubclass(kind, Mapping | list | tuple | np.ndarray) for kind in set(map(type, column)))
    return not (may_hold_dicts and any(holds_dicts(name, value) for value in column))
