"""Where indexes are kept: in the user's cache directory, or beside the data."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

import filelock
import numpy as np
import platformdirs
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.records.framing import Damage
from keras_dsops.records.index import FileIndex
from keras_dsops.records.naming import SIDECAR_DIRECTORY

FILE_ERRORS = (OSError, tf.errors.OpError)


def cache_directory() -> str:
    return os.path.expanduser(os.environ.get("KERAS_DSOPS_CACHE") or platformdirs.user_cache_dir("keras_dsops"))


def location(path: str, *, beside: bool) -> str:
    if beside:
        return storage.join(storage.parent(path), SIDECAR_DIRECTORY, os.path.basename(path) + ".index")
    return os.path.join(cache_directory(), "index", hashlib.sha256(os.fsencode(path)).hexdigest()[:40] + ".index")


def load(path: str, *, beside: bool) -> FileIndex | None:
    """The stored index, stale or not."""
    try:
        return FileIndex.from_bytes(path, storage.read_file(location(path, beside=beside)))
    except (FileNotFoundError, PermissionError):
        return None
    except FILE_ERRORS:
        if beside and storage.is_in_store(path):  # A fault that passes must not decide the order of an epoch.
            raise
        return None


def save(index: FileIndex, *, beside: bool) -> None:
    with storage.replacing(location(index.path, beside=beside)) as file:
        file.write(index.to_bytes())


def discard(path: str) -> None:
    """Removes a file's index from the cache directory, if what lies there is one."""
    if load(path, beside=False):
        storage.remove(location(path, beside=False))


def find_cut(old: FileIndex | None, new: FileIndex) -> Damage | None:
    """Notices a file that ends before records that it once had."""
    count = len(new.lengths)
    is_sound_up_to_its_end = all(fault.record == count and fault.lost == 1 for fault in new.damage)
    if (
        old is None
        or not is_sound_up_to_its_end
        or count >= len(old.lengths)
        or not np.array_equal(old.lengths[:count], new.lengths)
    ):
        return None
    if new.edges[0] != old.edges[0] and new.stamp.size >= 4096:
        return None
    cause = f"the file is cut short: it had {len(old.lengths):,} records when indexed, and now has {count:,}"
    return Damage(new.path, count, int(new.marks["offset"][-1]), cause, len(old.lengths) - count)


@contextlib.contextmanager
def claim(path: str, seconds: float) -> Iterator[bool]:
    """Whether no other process is indexing the file, after up to `seconds`. A claim ends with its process."""
    name = os.path.join(cache_directory(), "locks", os.path.basename(location(path, beside=False)) + ".lock")
    with contextlib.ExitStack() as held:
        is_free = True
        try:
            held.enter_context(filelock.FileLock(name, timeout=seconds))
        except filelock.Timeout:
            is_free = False
        except (OSError, NotImplementedError):  # With no locks, each process does all of the work.
            pass
        yield is_free
