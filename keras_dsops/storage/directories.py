"""Looking at and arranging files, wherever they are."""

import contextlib
import glob as local_glob
import os

import tensorflow as tf

from keras_dsops import threads
from keras_dsops.storage import listings, transfers
from keras_dsops.storage.drivers import REQUESTS_AT_ONCE, is_in_bucket, is_in_store
from keras_dsops.storage.paths import is_local, is_on_web, join, parent


def exists(path: str) -> bool:
    return listings.entry_at(path) != listings.Entry() if is_in_store(path) else tf.io.gfile.exists(path)


def is_file(path: str) -> bool:
    """Not a directory, a pipe or a device."""
    if is_in_store(path):
        return listings.entry_at(path).stamp is not None
    return os.path.isfile(path) if is_local(path) else exists(path) and not is_directory(path)


def is_directory(path: str) -> bool:
    if not is_in_store(path):
        return tf.io.gfile.isdir(path)
    try:
        entry = listings.entry_at(path)
    except PermissionError:
        if is_on_web(path):  # Servers that give out files often refuse to show their directories.
            return False
        raise
    return entry.is_directory and entry.stamp is None


def names_in(directory: str) -> list[str]:
    """Sorted; none if there is no such directory."""
    if is_in_store(directory):
        return sorted(listings.entries_in(directory)) if not is_on_web(directory) or is_directory(directory) else []
    return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(directory)) if is_directory(directory) else []


def glob(pattern: str) -> list[str]:
    if is_in_store(pattern):
        return listings.glob(pattern)
    if not is_local(pattern):
        return sorted(tf.io.gfile.glob(pattern))
    # The part of the path that exists is literal, even if it holds brackets.
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    return sorted(local_glob.glob(local_glob.escape(root) + pattern[len(root) :], recursive=True))


def make_directories(path: str) -> None:
    (transfers.make_directories if is_in_store(path) else tf.io.gfile.makedirs)(path)


def move(source: str, destination: str, overwrite: bool = True) -> None:
    """In a store, this is a copy and then a removal."""
    make_directories(parent(destination))
    if is_in_store(source):
        transfers.move(source, destination)
    else:
        tf.io.gfile.rename(source, destination, overwrite=overwrite)


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        (transfers.remove if is_in_store(path) else tf.io.gfile.remove)(path)


def remove_tree(directory: str) -> None:
    if not is_in_store(directory):
        tf.io.gfile.rmtree(directory)
        return
    entries = listings.entries_in(directory)
    for name in (name for name, entry in entries.items() if entry.is_directory):
        remove_tree(join(directory, name))
    files = [join(directory, name) for name, entry in entries.items() if entry.stamp]
    threads.in_parallel(remove, files, REQUESTS_AT_ONCE)
    if not is_in_bucket(directory):
        transfers.remove_empty_directory(directory)
