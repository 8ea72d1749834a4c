"""Looking at and arranging files, wherever they are."""

import contextlib
import glob as local_glob
import os
import re
import shutil
from collections.abc import Iterator

from keras_dsops import threads
from keras_dsops.storage import listings, transfers
from keras_dsops.storage.drivers import REQUESTS_AT_ONCE, is_in_store
from keras_dsops.storage.paths import check_depth, is_on_web, join, parent

# They lie at the top of a disk, and only the system may look into them.
SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "$RECYCLE.BIN")

_SEPARATOR = f"[/{re.escape(os.sep)}]"
_ANY_DEPTH = re.compile(rf"(^|(?<={_SEPARATOR}))\*\*({_SEPARATOR}+|$)")


def exists(path: str) -> bool:
    return listings.entry_at(path) != listings.Entry() if is_in_store(path) else os.path.exists(path)


def is_file(path: str) -> bool:
    """Not a directory, a pipe or a device."""
    if not is_in_store(path):
        return os.path.isfile(path)
    return listings.entry_at(path).file_stat is not None and not is_directory(path)


def is_directory(path: str) -> bool:
    """Where an object has a directory's name, it is the directory if the object is empty or `path` ends in a slash."""
    if not is_in_store(path):
        return os.path.isdir(path)
    try:
        entry = listings.entry_at(path)
    except PermissionError:
        if is_on_web(path):  # Servers that give out files often refuse to show their directories.
            return False
        raise
    return entry.is_directory and (entry.file_stat is None or not entry.file_stat.size or path.endswith("/"))


def names_in(directory: str) -> list[str]:
    """Sorted; none if there is no such directory."""
    if is_in_store(directory):
        return sorted(listings.entries_in(directory)) if not is_on_web(directory) or is_directory(directory) else []
    try:
        return sorted(os.listdir(directory or "."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def glob(pattern: str) -> list[str]:
    return listings.glob(pattern) if is_in_store(pattern) else sorted(set(_local_glob(pattern)))


def _local_glob(pattern: str) -> Iterator[str]:
    """The part of the path that exists is literal, even if it holds brackets."""
    root = os.path.dirname(pattern)
    while root != os.path.dirname(root) and not os.path.isdir(root):
        root = os.path.dirname(root)
    return _local_matches(local_glob.escape(root) + pattern[len(root) :])


def _local_matches(pattern: str) -> Iterator[str]:
    """Python's own `**` has no limit, and follows links that lead in a circle."""
    if not (anywhere := _ANY_DEPTH.search(pattern)):
        yield from local_glob.iglob(pattern)
        return
    start, rest = pattern[: anywhere.start()], pattern[anywhere.end() :]
    for top in local_glob.iglob(start) if start else [""]:
        for directory in _directories_in(top, set()):
            yield from _local_matches(os.path.join(local_glob.escape(directory), rest or "*"))


def _directories_in(directory: str, above: set[str]) -> Iterator[str]:
    """With itself, and without hidden ones. `above` has the real paths of those that led to it."""
    check_depth(directory, len(above))
    if (real := os.path.realpath(directory)) not in above:
        yield directory
        with os.scandir(directory or ".") as entries:
            names = [entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir()]
        for name in set(names).difference(SYSTEM_DIRECTORIES):
            yield from _directories_in(os.path.join(directory, name), above | {real})


def make_directories(path: str) -> None:
    if is_in_store(path):
        transfers.make_directories(path)
    else:
        os.makedirs(path or ".", exist_ok=True)


def move(source: str, destination: str) -> None:
    """In a store, this is a copy and then a removal."""
    make_directories(parent(destination))
    if is_in_store(source):
        transfers.move(source, destination)
    else:
        transfers.check_change()
        os.replace(source, destination)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_in_store(path):
            transfers.remove(path)
        else:
            transfers.check_change()
            os.remove(path)


def remove_if_empty(directory: str) -> None:
    """A bucket with a hierarchical namespace keeps a directory after its last object, as a disk does."""
    with contextlib.suppress(OSError):
        if not is_in_store(directory):
            os.rmdir(directory)
        elif is_directory(directory) and not names_in(directory):
            transfers.remove_empty_directory(directory)


def remove_tree(directory: str) -> None:
    if not is_in_store(directory):
        transfers.check_change()
        shutil.rmtree(directory)
        return
    entries = listings.entries_in(directory)
    for name in (name for name, entry in entries.items() if entry.is_directory):
        remove_tree(join(directory, name))
    files = [join(directory, name) for name, entry in entries.items() if entry.file_stat]
    threads.in_parallel(remove, files, REQUESTS_AT_ONCE, may_abandon=False)
    remove_if_empty(directory)
