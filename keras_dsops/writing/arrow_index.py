"""The index of a DataFrame that became an Arrow table or a Parquet file, as columns."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from keras_dsops.writing.indexes import clash, level_names

_UNNAMED_LEVEL = re.compile(r"__index_level_\d+__")


class IndexReader:
    """Takes batches in order, since pandas keeps a `RangeIndex` as metadata that all batches of a table repeat."""

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[range, int]] = {}  # Each with the number of its rows so far.

    def columns_of(self, batch: Any) -> list[tuple[str, Any]]:
        columns = list(zip(batch.schema.names, batch.columns, strict=True))
        levels = _levels(batch.schema)
        if not levels:
            return columns
        names, sources = zip(*levels, strict=True)
        by_name = dict(columns)
        holds_integers = isinstance(sources[0], range) or pa.types.is_integer(by_name[sources[0]].type)
        columns = [(name, array) for name, array in columns if name not in sources]
        for name, source in zip(level_names(names, holds_integers), sources, strict=False):
            values = self._next_of(name, source, batch.num_rows) if isinstance(source, range) else by_name[source]
            if (other := dict(columns).get(name)) is None:
                columns.append((name, values))
            elif not (other.equals(values) or other.to_pylist() == values.to_pylist()):
                raise clash(name)
        return columns

    def _next_of(self, name: str, whole: range, rows: int) -> Any:
        begun, done = self._ranges.pop(name, (whole, 0))
        part = whole[done : done + rows]
        if begun != whole or len(part) < rows:
            raise _misfit(name, begun)
        if done + rows < len(whole):
            self._ranges[name] = whole, done + rows
        return pa.array(part.start + part.step * np.arange(rows))

    def finish(self) -> None:
        for name, (whole, _) in self._ranges.items():
            raise _misfit(name, whole)


def _levels(schema: Any) -> list[tuple[str | None, str | range]]:
    """Each level's name, and its column or range. Polars and DuckDB keep the columns, but not the metadata."""
    metadata = schema.pandas_metadata or {}
    names = {column.get("field_name"): column["name"] for column in metadata.get("columns", ())}
    levels: list[tuple[str | None, str | range]] = []
    for level in metadata.get("index_columns") or filter(_UNNAMED_LEVEL.fullmatch, schema.names):
        if isinstance(level, dict):
            name = None if level["name"] is None else str(level["name"])
            levels.append((name, range(level["start"], level["stop"], level["step"])))
        elif level in schema.names:
            name = names.get(level, level)
            levels.append((None if name is None or _UNNAMED_LEVEL.fullmatch(name) else name, level))
    return levels


def _misfit(name: str, whole: range) -> ValueError:
    return ValueError(
        f"pandas kept the index {name!r} only as {whole}, and the rows have since been filtered, split or joined, so "
        "their values are unknown. Call `reset_index()` before the DataFrame is converted or saved. To leave the "
        "index out of an Arrow table, pass its `replace_schema_metadata()`."
    )
