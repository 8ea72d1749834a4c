"""The caches in a directory that was given as `cache`: what they are called, and when they are removed."""

import contextlib
import pathlib
import re
import time
from typing import NamedTuple

MANIFEST, ARRAYS = "manifest.json", "arrays.npy"
CHOICES_KEPT = 4
UNUSED_SECONDS = 30 * 24 * 3600

# Those two, and the file of each array of a `ColumnFormat`, as it is while the cache is filled and was in version 1.
_OWN_FILE = re.compile(r"manifest\.json|(arrays|column\d+(-offsets\d+)?|bool|(q?u?int|b?float|complex)\d+)\.npy")
_FINISHED = re.compile(r"columns(-[0-9a-f]{16}){2}((-[0-9a-f]{16}){2})?")  # Release 0.2.0 had two parts.
_PARTIAL = re.compile(rf"\.{_FINISHED.pattern}\.[0-9a-f]{{32}}")
_ABANDONED_SECONDS = 24 * 3600


class Name(NamedTuple):
    """Each part is a digest.

    Attributes:
        data: The files' paths and the features' names.
        choice: The records that `where` keeps.
        part: The validation split and the subset.
        contents: All that decides the values.
    """

    data: str
    choice: str
    part: str
    contents: str

    def __str__(self) -> str:
        return "-".join(["columns", *self])


def remove_outdated(root: pathlib.Path, current: Name) -> None:
    """Makes room for a new cache. The parts of one split, such as folds, never displace each other."""
    idle_seconds: dict[Name, float] = {}
    for directory in root.glob("*columns-*"):
        parts = directory.name.split("-")[1:]
        is_finished = _FINISHED.fullmatch(directory.name)
        if is_finished and len(parts) == len(current):
            idle_seconds[Name(*parts)] = _idle_seconds(directory)
        elif is_finished or (_PARTIAL.fullmatch(directory.name) and _idle_seconds(directory) > _ABANDONED_SECONDS):
            remove_own_files(directory)
    newest_first = sorted((name for name in idle_seconds if name.data == current.data), key=idle_seconds.__getitem__)
    choices = list(dict.fromkeys(name.choice for name in (current, *newest_first)))[:CHOICES_KEPT]
    for name, idle in idle_seconds.items():
        is_displaced = name.data == current.data and (name.choice not in choices or name[:3] == current[:3])
        if name != current and (is_displaced or idle > UNUSED_SECONDS):
            remove_own_files(root / str(name))


def _idle_seconds(directory: pathlib.Path) -> float:
    try:
        return time.time() - max(path.stat().st_mtime for path in (directory, *directory.iterdir()))
    except OSError:  # Its process has just finished.
        return 0


def remove_own_files(directory: pathlib.Path) -> None:
    """The directory goes too, unless somebody has put other files in it. A link is not followed."""
    if directory.is_symlink():
        return
    with contextlib.suppress(OSError):
        for path in list(directory.iterdir()):
            if _OWN_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        directory.rmdir()
