"""Reading, writing and replacing files, wherever they are.

MERGED: Who may read a local file. What is made from a file, or takes its place, is open to nobody else.
"""

import contextlib
import errno
import functools
import io
import operator
import os
import re
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_dsops.storage import listings, transfers
from keras_dsops.storage.directories import make_directories, move, remove
from keras_dsops.storage.drivers import is_in_store
from keras_dsops.storage.listings import FileStat
from keras_dsops.storage.paths import is_in_bucket, is_local, join, parent


class Access(NamedTuple):
    mode: int
    group: int | None = None


PRIVATE = Access(stat.S_IRUSR | stat.S_IWUSR)


def access_of(paths: Iterable[str]) -> Access | None:
    """What all of these files allow. `None` if none is a local file, which leaves it to the umask or the store."""
    statuses = [os.stat(path) for path in paths if is_local(path) and os.path.isfile(path)]
    if not statuses:
        return None
    mode = functools.reduce(operator.and_, (status.st_mode for status in statuses), 0o666)
    groups = {status.st_gid for status in statuses}
    return Access(mode, groups.pop()) if len(groups) == 1 else Access(_without_group(mode))


def _without_group(mode: int) -> int:
    """The group gets only what everybody has."""
    return mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3


def create(path: str, flags: int, access: Access | None) -> int:
    """An opener for `io.FileIO`. The file is never more open than `access`, even for a moment."""
    if access is None:
        return os.open(path, flags, 0o666)
    descriptor, mode = os.open(path, flags, PRIVATE.mode), access.mode
    try:
        if access.group is not None and access.group != os.fstat(descriptor).st_gid:
            os.chown(path, -1, access.group)
    except OSError:  # This user is not in that group.
        mode = _without_group(mode)
    with contextlib.suppress(OSError):  # Some mounts give every file one mode.
        os.chmod(path, mode)
    return descriptor


_WHOLE_OBJECT_AHEAD = 2**27


def file_stat(path: str) -> FileStat:
    if not is_in_store(path):
        status = os.stat(path)
        return FileStat(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if (found := listings.entry_at(path).file_stat) is None:
        raise FileNotFoundError(errno.ENOENT, "No such object", path)
    return found


@contextlib.contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Adds the path to the system's errors. Those about a file that is already open have none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        advice = " (free some space, or choose another directory)" * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        raise OSError(error.errno, f"{error.strerror}{advice}", path) from None


class _NamedOutput(io.FileIO):
    """Lies under a buffer, so it sees each failure to write, and no error of the code that makes the data."""

    def __init__(self, path: str, mode: str, known_as: str, access: Access | None) -> None:
        self._known_as = known_as
        with naming_errors(known_as):
            super().__init__(path, mode, opener=functools.partial(create, access=access))

    def write(self, data: Any, /) -> int:
        with naming_errors(self._known_as):
            return super().write(data)

    def close(self) -> None:
        with naming_errors(self._known_as):
            super().close()


def open_file(
    path: str, mode: str = "rb", known_as: str | None = None, access: Access | None = None
) -> contextlib.AbstractContextManager[BinaryIO]:
    """A failure to write names the file. For a temporary one, `known_as` is the name that the user knows.

    An object in a store can only be written this way. It is read through `read_file` or a stream.
    """
    if is_in_store(path):
        return _uploading(path)
    if mode == "rb":
        return open(path, "rb", io.DEFAULT_BUFFER_SIZE)  # A given size saves asking whether it is a terminal.
    return io.BufferedWriter(_NamedOutput(path, mode, known_as or path, access))


@contextlib.contextmanager
def _uploading(path: str) -> Iterator[BinaryIO]:
    """Through a local file, so that a failed upload can be tried again, and nothing is sent after an error."""
    with tempfile.TemporaryDirectory(prefix="keras_dsops-") as directory:
        with open_file(staged := os.path.join(directory, "upload"), "wb") as file:
            yield file
        transfers.upload(staged, path)


def sync(file: BinaryIO, known_as: str) -> None:
    """Waits until a local file is on the disk. Some file systems report only now that they are full."""
    file.flush()
    with naming_errors(known_as):
        os.fsync(file.fileno())


def read_file(path: str, offset: int = 0, size: int = -1) -> bytes:
    if is_in_store(path):
        length = file_stat(path).size
        stop = length if size < 0 else min(offset + size, length)
        with contextlib.closing(transfers.Download(path, offset, stop, _WHOLE_OBJECT_AHEAD)) as download:
            return download.read(max(stop - offset, 0))
    with open_file(path) as file:
        file.seek(offset)
        return file.read(size)


def read_into(file: Any, offset: int, room: np.ndarray) -> int:
    file.seek(offset)
    return fill(file, room)


def fill(file: Any, room: np.ndarray) -> int:
    """Reads on into `room`, and returns how many bytes there were."""
    if hasattr(file, "readinto"):
        return file.readinto(room)
    data = file.read(len(room))
    room[: len(data)] = np.frombuffer(data, np.uint8)
    return len(data)


def temporary_name(path: str) -> str:
    """A hidden sibling, which no directory or glob of ours picks up."""
    return join(parent(path), f".{uuid.uuid4().hex}.partial")


def is_temporary(name: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", name))


def check_writable(directory: str) -> None:
    """Fails now, and not after hours of work, if files cannot be written there and then put into place."""
    first, second = (temporary_name(join(directory, "trial")) for _ in range(2))
    make_directories(directory)
    try:
        with open_file(first, "wb", known_as=directory) as file:
            file.write(b"trial")
        try:
            if not is_in_bucket(directory):
                move(first, second)
        except OSError as error:
            raise OSError(
                f"Files cannot be renamed in {directory!r} ({error.strerror or error}), so they cannot be made to "
                "appear whole. If a bucket is mounted there, pass its URL, such as 's3://bucket/name'. Otherwise "
                "choose another directory."
            ) from None
    finally:
        remove(first)
        remove(second)


@contextlib.contextmanager
def replacing(path: str, durable: bool = False, access: Access | None = None) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole. By default it keeps that file's `access`."""
    if is_in_bucket(path):
        with open_file(path, "wb") as file:
            yield file
        return
    make_directories(parent(path))
    partial = temporary_name(path)
    try:
        with open_file(partial, "wb", path, access or access_of([path])) as file:
            yield file
            if durable and is_local(path):
                sync(file, path)
        move(partial, path)
    finally:
        remove(partial)
