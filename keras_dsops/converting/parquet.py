"""Parquet files, alone or in directories such as Spark's `day=3/`."""

import collections
import io
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from keras_dsops import storage
from keras_dsops.converting.source import Source, is_clutter
from keras_dsops.messages import DataError
from keras_dsops.writing.encoder import Encoder
from keras_dsops.writing.rows import Table

_MAGIC = b"PAR1"
_SUFFIXES = (".parquet", ".parq", ".pq")
_BYTES_AT_A_TIME = 2**22
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_files(entry: str) -> Iterator[str]:
    """Those that a path, a directory or a glob names. One that is named like Parquet counts, however it starts."""
    if storage.is_directory(entry):
        for name in storage.names_in(entry):
            if not (is_clutter(name) or (name.startswith("_") and "=" not in name)):
                yield from parquet_files(storage.join(entry, name))
    elif not storage.exists(entry):
        for path in storage.glob(entry):
            yield from parquet_files(path) if storage.exists(path) else ()
    elif entry.lower().endswith(_SUFFIXES) or (storage.is_file(entry) and storage.read_file(entry, size=4) == _MAGIC):
        yield entry


def parquet_source(entries: Sequence[str], float_dtype: str | None) -> Source:
    from keras_dsops.writing import arrow

    partitions: dict[str, dict[str, Any]] = {}
    for entry in entries:
        found = {storage.absolute(path): _partition(path, entry) for path in parquet_files(entry)}
        if not found:
            raise FileNotFoundError(f"No Parquet files match {entry!r}.")
        partitions |= found
    is_number: dict[str, bool] = collections.defaultdict(lambda: True)
    for name, value in (pair for partition in partitions.values() for pair in partition.items()):
        is_number[name] &= value is None or bool(re.fullmatch(r"-?\d{1,18}", value))

    def tables() -> Iterator[Table]:
        for path, partition in partitions.items():
            constants = {name: int(value) if value and is_number[name] else value for name, value in partition.items()}
            for columns in (columns for batch in _batches(path) for columns in arrow.batches_of(batch)):
                rows = len(next(iter(columns.values()), ()))
                yield Table({name: [value] * rows for name, value in constants.items()} | columns, rows)

    encoder, length = Encoder(float_dtype), sum(_opened(path).metadata.num_rows for path in partitions)
    return Source(list(partitions), encoder.encode(tables()), length, encoder.finish, [])


def _partition(path: str, entry: str) -> dict[str, str | None]:
    """The columns that are stored in the names of the directories from `entry` down, and not in the file."""
    top = os.path.dirname(re.split(r"[*?\[]", entry)[0].rstrip("/"))
    pairs = (part.split("=", 1) for part in os.path.dirname(path).removeprefix(top).split("/") if "=" in part)
    unquote = urllib.parse.unquote
    return {} if path == entry else {unquote(k): None if v == _NULL_PARTITION else unquote(v) for k, v in pairs}


def _opened(path: str) -> Any:
    import pyarrow.parquet

    try:
        file = path if storage.is_local(path) else _RemoteFile(path)
        return pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except pyarrow.ArrowInvalid as error:
        raise DataError(f"{path!r} is not a whole Parquet file: {error}") from error


def _batches(path: str) -> Iterator[Any]:
    with _opened(path) as file:
        stored = sum(file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))
        rows = min(_BYTES_AT_A_TIME * file.metadata.num_rows // max(stored, 1) + 1, 2**16)
        try:
            for number in range(file.num_row_groups):
                yield from file.iter_batches(rows, [number], use_threads=False)
        except (OSError, ValueError) as error:
            raise DataError(f"{path!r} cannot be read: {error}") from error


class _RemoteFile(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._size, self._position = path, storage.stamp(path).size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = storage.read_file(self._path, self._position, size)
        self._position += len(data)
        return data
