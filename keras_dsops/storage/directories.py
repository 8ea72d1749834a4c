"""Looking at and arranging files, wherever they are."""

import contextlib
import glob as local_glob
import os
import shutil

from keras_dsops import threads
from keras_dsops.storage import listings, transfers
from keras_dsops.storage.drivers import REQUESTS_AT_ONCE, is_in_store
from keras_dsops.storage.paths import is_on_web, join, parent, too_deep


def exists(path: str) -> bool:
    return listings.entry_at(path) != listings.Entry() if is_in_store(path) else os.path.exists(path)


def is_file(path: str) -> bool:
    """Not a directory, a pipe or a device."""
    if not is_in_store(path):
        return os.path.isfile(path)
    return listings.entry_at(path).stamp is not None and not is_directory(path)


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
    return entry.is_directory and (entry.stamp is None or not entry.stamp.size or path.endswith("/"))


def names_in(directory: str) -> list[str]:
    """Sorted; none if there is no such directory."""
    if is_in_store(directory):
        return sorted(listings.entries_in(directory)) if not is_on_web(directory) or is_directory(directory) else []
    try:
        return sorted(os.listdir(directory or "."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def glob(pattern: str) -> list[str]:
    try:
        return listings.glob(pattern) if is_in_store(pattern) else _local_glob(pattern)
    except RecursionError:
        raise too_deep(pattern) from None


def _local_glob(pattern: str) -> list[str]:
    """The part of the path that exists is literal, even if it holds brackets."""
    root = os.path.dirname(pattern)
    while root != os.path.dirname(root) and not os.path.isdir(root):
        root = os.path.dirname(root)
    return sorted(local_glob.glob(local_glob.escape(root) + pattern[len(root) :], recursive=True))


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
    files = [join(directory, name) for name, entry in entries.items() if entry.stamp]
    threads.in_parallel(remove, files, REQUESTS_AT_ONCE, may_abandon=False)
    remove_if_empty(directory)
