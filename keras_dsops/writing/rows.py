"""The forms of data that the writer takes, as one dict for each record."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.dataset.record_dataset import RecordDataset
from keras_dsops.messages import listing
from keras_dsops.writing.unbatching import records_of


def records_in(data: Any) -> tuple[Iterable[Any], int | None]:
    """The records, and how many there are if that is known."""
    if isinstance(data, RecordDataset):
        return records_of(data), data.num_records
    if isinstance(data, tf.data.Dataset):
        length = int(data.cardinality())
        if length == tf.data.INFINITE_CARDINALITY:
            raise ValueError("`data` repeats for ever. Remove `.repeat()`, or add `.take(n)`.")
        return data, length if length >= 0 else None
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise ValueError(f"`data` has several columns named {listing(data.columns[data.columns.duplicated()])}.")
        data = dict(data.items())
    if isinstance(data, Mapping):
        return _rows_of_columns({name: _as_column(name, column) for name, column in flattened(data)})
    if isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an iterable of dicts, a dict of arrays, a DataFrame or a `tf.data.Dataset`. "
            f"Received: {type(data).__name__}"
        )
    return data, len(data) if isinstance(data, Sized) else None


def flattened(row: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Nested dicts get names joined with `/`."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(name, str):
            raise TypeError(f"Feature names must be strings. Received: {name!r}")
        nested = [(f"{name}/{key}", item) for key, item in flattened(value)] if isinstance(value, Mapping) else None
        for key, item in [(name, value)] if nested is None else nested:
            if key in flat:
                raise ValueError(f"Two features would both be named {key!r}. Rename one.")
            flat[key] = item
    return list(flat.items())


def _as_column(name: str, column: Any) -> Any:
    if hasattr(column, "isna"):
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


def _rows_of_columns(columns: dict[str, Any]) -> tuple[Iterator[dict[str, Any]], int]:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of `data` must have the same length. Received: {lengths}")
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    return rows, max(lengths.values(), default=0)
