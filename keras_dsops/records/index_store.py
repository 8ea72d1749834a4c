"""Where indexes are kept: in the user's cache directory, or beside the data."""

import contextlib
from collections.abc import Iterator

import filelock

from keras_dsops import storage
from keras_dsops.records import user_cache
from keras_dsops.records.index import FileIndex
from keras_dsops.records.sidecars import SIDECAR_DIRECTORY


def location(path: str, *, beside: bool) -> str:
    if beside:
        return storage.join(storage.parent(path), SIDECAR_DIRECTORY, storage.name_of(path) + ".index")
    return user_cache.location(user_cache.INDEXES, path, ".index")


def load(path: str, *, beside: bool) -> FileIndex | None:
    """The stored index, stale or not."""
    try:
        return FileIndex.from_bytes(path, storage.read_file(location(path, beside=beside)))
    except (FileNotFoundError, PermissionError):
        return None
    except OSError:
        if beside and storage.is_in_store(path):  # A fault that passes must not decide the order of an epoch.
            raise
        return None


def save(index: FileIndex, *, beside: bool) -> None:
    place = location(index.path, beside=beside)
    if beside:
        writing = storage.replacing(place, access=storage.access_of([index.path]))
    else:
        writing = user_cache.writing(place, index.path)
    with writing as file:
        file.write(index.to_bytes())


def discard(path: str) -> None:
    """Removes a file's index from the cache directory, if what lies there is one."""
    if load(path, beside=False):
        storage.remove(location(path, beside=False))


@contextlib.contextmanager
def claim(path: str, seconds: float) -> Iterator[bool]:
    """Whether no other process is indexing the file, after up to `seconds`. A claim ends with its process."""
    name = user_cache.location(user_cache.LOCKS, path, ".index.lock")
    with contextlib.ExitStack() as held:
        is_free = True
        try:
            held.enter_context(filelock.FileLock(name, timeout=seconds))
        except filelock.Timeout:
            is_free = False
        except (OSError, NotImplementedError):  # With no locks, each process does all of the work.
            pass
        yield is_free
