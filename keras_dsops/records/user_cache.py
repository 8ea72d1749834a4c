"""The user's cache directory: what lies there, and what keeps it within its bound.

Each file is named for the path of the data file that it was made from, and `sources/` tells which path that is. Only
the user can read any of it, since columns hold the data's values.
"""

import collections
import contextlib
import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO, NamedTuple

import platformdirs

from keras_dsops import storage

DEFAULT_BYTES = 10 * 2**30
INDEXES, COLUMNS, LOCKS, _SOURCES = "index", "columns", "locks", "sources"

_ABANDONED_SECONDS = 24 * 3600
_NAMES = {
    INDEXES: re.compile(r"(?P<source>[0-9a-f]{40})\.index"),
    COLUMNS: re.compile(r"(?P<source>[0-9a-f]{40})(-(?P<contents>[0-9a-f]{16})-[0-9a-f]{16})?\.column"),
    LOCKS: re.compile(r"(?P<source>[0-9a-f]{40})\.index\.lock"),
    _SOURCES: re.compile(r"(?P<source>[0-9a-f]{40})\.path"),
}


class Entry(NamedTuple):
    """A file that the package wrote. `source` is "" while it is being written, and only a column has `contents`."""

    kind: str
    path: str
    source: str
    contents: str | None
    size: int
    last_used: float


def directory() -> str:
    return os.path.expanduser(os.environ.get("KERAS_DSOPS_CACHE") or platformdirs.user_cache_dir("keras_dsops"))


def most_bytes() -> int:
    text = os.environ.get("KERAS_DSOPS_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not text.isdecimal():
        raise ValueError(f"KERAS_DSOPS_CACHE_BYTES must be a whole number of bytes. Received: {text!r}")
    return int(text)


def source_of(data_path: str) -> str:
    return hashlib.sha256(os.fsencode(data_path)).hexdigest()[:40]


def location(kind: str, data_path: str, suffix: str) -> str:
    return os.path.join(directory(), kind, source_of(data_path) + suffix)


@contextlib.contextmanager
def writing(path: str, data_path: str) -> Iterator[BinaryIO]:
    with storage.replacing(path, access=storage.PRIVATE) as file:
        yield file
        if not os.path.exists(note := location(_SOURCES, data_path, ".path")):
            with storage.replacing(note, access=storage.PRIVATE) as note_file:
                note_file.write(os.fsencode(data_path))


def mark_as_used(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def data_path_of(source: str) -> str | None:
    """`None` for what release 0.2.0 left."""
    try:
        return os.fsdecode(storage.read_file(os.path.join(directory(), _SOURCES, f"{source}.path")))
    except OSError:
        return None


def is_gone(data_path: str | None) -> bool:
    """No store is asked, since this call of the user's may not have named it."""
    return data_path is not None and storage.is_local(data_path) and not os.path.exists(data_path)


def entries() -> list[Entry]:
    found = []
    for kind, pattern in _NAMES.items():
        with contextlib.suppress(OSError), os.scandir(os.path.join(directory(), kind)) as files:
            for file in files:
                if (match := pattern.fullmatch(file.name)) or storage.is_temporary(file.name):
                    parts = match.groupdict() if match else {"source": ""}
                    with contextlib.suppress(FileNotFoundError):
                        size, used = file.stat().st_size, file.stat().st_mtime
                        found.append(Entry(kind, file.path, parts["source"], parts.get("contents"), size, used))
    return found


def tidy(in_use: Collection[str] = ()) -> None:
    """Removes what is of no more use, and then the least recently used until the rest is within the bound.

    It spares the files `in_use`, and the indexes of data that may still exist: without one, a file is read again in
    full, and a cut goes unnoticed.
    """
    found = entries()
    useless = set(_useless(found))
    _remove(useless)
    kept = [entry for entry in found if entry not in useless]
    excess = sum(entry.size for entry in kept) - most_bytes()
    for entry in sorted(kept, key=lambda entry: entry.last_used) if excess > 0 else ():
        is_spare = entry.kind == COLUMNS or (entry.kind == INDEXES and is_gone(data_path_of(entry.source)))
        if excess > 0 and is_spare and entry.source and entry.path not in in_use:
            _remove([entry])
            excess -= entry.size


def _useless(found: list[Entry]) -> Iterator[Entry]:
    by_source = collections.defaultdict(list)
    for entry in found:
        by_source[entry.source].append(entry)
    for source, own in by_source.items():
        is_described = bool(source) and any(entry.kind in (INDEXES, COLUMNS) for entry in own)
        litter = [entry for entry in own if entry.kind == LOCKS or not is_described]
        yield from (entry for entry in litter if time.time() - entry.last_used > _ABANDONED_SECONDS)
        if source and (columns := [entry for entry in own if entry.kind == COLUMNS]):
            current = max(columns, key=lambda entry: entry.last_used).contents
            is_orphan = current is None or is_gone(data_path_of(source))
            yield from (entry for entry in columns if is_orphan or entry.contents != current)


def clear() -> int:
    """Returns the bytes that it freed. What other processes are writing stays."""
    oldest = time.time() - _ABANDONED_SECONDS
    return _remove(entry for entry in entries() if entry.source or entry.last_used < oldest)


def _remove(unwanted: Iterable[Entry]) -> int:
    freed = 0
    for entry in unwanted:
        with contextlib.suppress(OSError):  # Another process was quicker, or on Windows has it open.
            os.remove(entry.path)
            freed += entry.size
    return freed
