"""Who may read a local file. What is made from a file, or takes its place, is open to nobody else."""

import contextlib
import functools
import operator
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from keras_dsops.storage.paths import is_local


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
