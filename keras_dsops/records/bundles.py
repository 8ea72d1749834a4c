"""Copies of the indexes of one directory of a store, in one object, so that thousands load in a few requests.

A copy is used only while its `FileStat` is the shard's. So a bundle that is outdated, torn or lost costs only time.
"""

import collections
import json
from collections.abc import Iterable, Sequence

from keras_dsops import storage
from keras_dsops.records.index import FileIndex
from keras_dsops.records.shard_names import SIDECAR_DIRECTORY
from keras_dsops.storage.text import parse_json

VERSION = 1


def load(paths: Sequence[str]) -> dict[str, FileIndex | None]:
    """What bundles have for these files, stale or not."""
    found: dict[str, FileIndex | None] = {}
    for directory, members in _crowded_directories(paths).items():
        stored = _read(directory)
        found |= {path: FileIndex.from_bytes(path, stored.get(storage.name_of(path), b"")) for path in members}
    return found


def save(indexes: Sequence[FileIndex]) -> None:
    """Keeps what a bundle has for other files that are still there."""
    by_path = {index.path: index for index in indexes}
    for directory, members in _crowded_directories(by_path).items():
        present = set(storage.names_in(directory))
        stored = {name: data for name, data in _read(directory).items() if name in present}
        stored |= {storage.name_of(path): by_path[path].to_bytes() for path in members}
        header = {"version": VERSION, "sizes": {name: len(data) for name, data in stored.items()}}
        with storage.replacing(_location(directory)) as file:
            file.writelines([json.dumps(header).encode(), b"\n", *stored.values()])


def _location(directory: str) -> str:
    return storage.join(directory, SIDECAR_DIRECTORY, "indexes.bundle")


def _crowded_directories(paths: Iterable[str]) -> dict[str, list[str]]:
    by_directory = collections.defaultdict(list)
    for path in filter(storage.is_in_store, paths):
        by_directory[storage.parent(path)].append(path)
    return {directory: members for directory, members in by_directory.items() if len(members) >= storage.MANY_OBJECTS}


def _read(directory: str) -> dict[str, bytes]:
    try:
        line, _, data = storage.read_file(_location(directory)).partition(b"\n")
        header = parse_json(line)
    except (FileNotFoundError, PermissionError, ValueError):
        return {}
    stored, start = {}, 0
    for name, size in header["sizes"].items() if header.get("version") == VERSION else ():
        stored[name], start = data[start : start + size], start + size
    return stored
