"""What is in a store. One call of the user's asks about the same objects many times, so it remembers the answers.

MERGED: What tells one state of a file from another.
"""

import collections
import contextlib
import contextvars
import dataclasses
import fnmatch
import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from keras_dsops import threads
from keras_dsops.storage import requests
from keras_dsops.storage.drivers import REQUESTS_AT_ONCE, is_in_store
from keras_dsops.storage.paths import check_depth, is_on_web, join, parent

# What fsspec's drivers call an object's version, best first.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "Last-Modified", "mtime")


class FileStat(NamedTuple):
    """Changes whenever the file does.

    A store's times say nothing reliable. There, `modified` is a digest of the object's name, and `changed` one of its
    ETag or generation.
    """

    size: int
    modified: int
    changed: int

    def is_replaced_by(self, newer: "FileStat") -> bool:
        """For objects: whether it is another version under the same name, and so not a copy that was made elsewhere."""
        return self.modified == newer.modified and self != newer


def stat_of_object(path: str, details: Mapping[str, Any]) -> FileStat:
    version = next((str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key)), "")
    return FileStat(details["size"], _digest(path.partition("://")[2]), _digest(version))


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:7])


# For fewer objects than this, a request for each is cheaper than listing a directory that may be huge.
MANY_OBJECTS = 16

_WILDCARD = re.compile(r"[*?[]")


@dataclasses.dataclass(frozen=True)
class Entry:
    """With neither, there is nothing at the path. A bucket can have an object and a directory of one name."""

    file_stat: FileStat | None = None
    is_directory: bool = False
    is_gzip_encoded: bool = False  # Tools that compress as they upload mark an object so, and keep its name.


@dataclasses.dataclass
class _Known:
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    directories: dict[str, dict[str, Entry]] = dataclasses.field(default_factory=dict)


_known: contextvars.ContextVar[_Known | None] = contextvars.ContextVar("known", default=None)


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """In here, a store is asked about each directory and object only once, until this code writes to one."""
    token = _known.set(_known.get() or _Known())
    try:
        yield
    finally:
        _known.reset(token)


def forget() -> None:
    if known := _known.get():
        known.entries, known.directories = {}, {}


def look_up(paths: Iterable[str]) -> None:
    """Learns about all of these in few requests, or else in many at once."""
    by_directory = collections.defaultdict(list)
    for path in filter(is_in_store, paths):
        if _recalled(path) is None:
            by_directory[parent(path)].append(path)

    def try_listing(directory: str) -> None:
        with contextlib.suppress(PermissionError):  # Some users may read objects, but not list them.
            entries_in(directory)

    def try_asking(path: str) -> None:
        with contextlib.suppress(PermissionError):  # Whoever needs the object gets this error.
            entry_at(path)

    crowded = [name for name, paths in by_directory.items() if len(paths) >= MANY_OBJECTS and not is_on_web(name)]
    threads.in_parallel(try_listing, crowded, REQUESTS_AT_ONCE)
    unknown = [path for paths in by_directory.values() for path in paths if _recalled(path) is None]
    threads.in_parallel(try_asking, unknown, REQUESTS_AT_ONCE)


def _recalled(path: str) -> Entry | None:
    if not (known := _known.get()):
        return None
    path = path.rstrip("/")
    if (entry := known.entries.get(path)) or is_on_web(path):  # A web page need not link to every file.
        return entry
    if (directory := parent(path)) == path:
        return None
    if (listed := known.directories.get(directory)) is not None:
        return listed.get(posixpath.basename(path), Entry())
    above = _recalled(directory)
    return above if above == Entry() else None


def entry_at(path: str) -> Entry:
    if entry := _recalled(path):
        return entry
    try:
        details = requests.run(path, lambda driver, url: driver._info(url))
    except FileNotFoundError:
        entry = Entry()
    else:
        is_directory = details["type"] == "directory" or details.get("mimetype") == "text/html"
        if not is_directory and details["size"] is None:
            raise OSError(f"The server does not tell the size of {path!r}. Download the file, or use another server.")
        entry = Entry(is_directory=True) if is_directory else _object_entry(path, details)
        # Tools mark a directory with an empty object, and the driver then reports only that.
        if entry.file_stat and (not entry.file_stat.size or path.endswith("/")) and not is_on_web(path):
            with contextlib.suppress(PermissionError):
                entry = dataclasses.replace(entry, is_directory=bool(entries_in(path)))
    if known := _known.get():
        known.entries[path.rstrip("/")] = entry
    return entry


def _object_entry(path: str, details: dict[str, Any]) -> Entry:
    encoding = details.get("contentEncoding") or (details.get("content_settings") or {}).get("content_encoding")
    return Entry(stat_of_object(path, details), is_gzip_encoded=encoding == "gzip")


def entries_in(directory: str) -> dict[str, Entry]:
    """By name; empty if there is no such directory. A web page gives only names. The driver joins a bucket's pages."""
    known, key = _known.get() or _Known(), directory.rstrip("/")
    if (listed := known.directories.get(key)) is not None:
        return listed

    async def below(driver: Any, url: str) -> list[dict[str, Any]]:
        own = driver._strip_protocol(url).rstrip("/")
        return [each for each in await driver._ls(url, detail=True) if each["name"].rstrip("/") != own]

    listed = {}
    with contextlib.suppress(FileNotFoundError):
        for details in requests.run(directory, below, is_brief=is_on_web(directory)):
            name = posixpath.basename(details["name"].rstrip("/"))
            entry = listed.get(name, Entry())
            if details["type"] == "directory":
                listed[name] = dataclasses.replace(entry, is_directory=True)
            elif not is_on_web(directory):
                found = _object_entry(join(directory, name), details)
                listed[name] = dataclasses.replace(found, is_directory=entry.is_directory)
            elif not re.search("[?#]", name):  # Such links sort the page.
                listed[name] = entry
    known.directories[key] = listed
    return listed


def glob(pattern: str) -> list[str]:
    """As for local files: `*` stays within a name, and `**` goes into directories."""
    root = pattern
    while _WILDCARD.search(root) and root != parent(root):
        root = parent(root)
    parts = [part for part in pattern[len(root) :].split("/") if part]
    return sorted(set(_matches(root, parts))) if parts else []


def _matches(directory: str, parts: list[str], depth: int = 0) -> Iterator[str]:
    check_depth(directory, depth)
    part, *rest = parts
    if part == "**":
        yield from _matches(directory, rest or ["*"], depth)
    for name, entry in entries_in(directory).items():
        is_hidden = name.startswith(".") and not part.startswith(".")
        if is_hidden or not (name == part or fnmatch.fnmatchcase(name, part)):
            continue
        if part != "**" and not rest:
            yield join(directory, name)
        elif entry.is_directory:
            yield from _matches(join(directory, name), parts if part == "**" else rest, depth + 1)
