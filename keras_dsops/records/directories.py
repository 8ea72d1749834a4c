"""The shards of a directory. Whoever names one means all that is in it, as one whole set."""

import collections
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_dsops import storage
from keras_dsops.messages import DataError
from keras_dsops.records import journals, shard_names, splits
from keras_dsops.records.sidecars import is_hidden_directory, is_sidecar, starts_with_record

_FILES_PROBED = 3  # For each suffix in a directory.
_MOST_DIRECTORIES_SEARCHED = 200


class Contents(NamedTuple):
    """The files of a directory and of its partitions, and the other directories that are in those."""

    files: list[str]
    others: list[str]


def contents_of(directory: str) -> Contents:
    contents, seen = Contents([], []), set[str]()

    def add(directory: str, depth: int) -> None:
        storage.check_depth(directory, depth)
        if (real := os.path.realpath(directory) if storage.is_local(directory) else directory) in seen:
            return
        seen.add(real)
        for path, is_directory in _entries(directory):
            if not is_directory:
                contents.files.append(path)
            elif "=" in storage.name_of(path):
                add(path, depth + 1)
            else:
                contents.others.append(path)
        journals.refuse_unfinished(directory, lambda name: True)

    add(directory, 0)
    return contents


def _entries(directory: str) -> Iterator[tuple[str, bool]]:
    """Each path in it that is not hidden, and whether that is a directory."""
    paths = [storage.join(directory, name) for name in storage.names_in(directory) if not name.startswith(".")]
    storage.look_up(paths)
    for path in paths:
        name = storage.name_of(path)
        if not storage.is_directory(path):
            yield path, False
        elif not (is_hidden_directory(name) or name.endswith(journals.UNFINISHED_SUFFIX)):
            yield path, True


def describe_faults(shards: Sequence[str]) -> str:
    return shard_names.describe_gaps(shards) or shard_names.describe_copies(shards)


def check_one_set(directory: str, shards: Sequence[str], others: Sequence[str], may_pool_splits: bool) -> None:
    is_flat = all(len(storage.names_below(directory, shard)) == 1 for shard in shards)
    beside, below = storage.join(directory, "*"), storage.join(directory, "**")
    if faults := describe_faults(shards):
        raise DataError(
            f"{directory!r} is not one whole set of shards: {faults} Restore what is missing, and move copies away. "
            f"To read the files as they are, pass a list or a glob, such as {beside if is_flat else below!r}."
        )
    if unread := _describe_unread(others):
        raise DataError(
            f"{directory!r} has shards of its own, and {unread}. To read all, pass {below!r}. To read only its own, "
            f"pass a list or a glob, such as {beside!r}."
        )
    if not may_pool_splits and (pooled := splits.describe_pooling(directory, shards)):
        raise DataError(
            f"{pooled} Name the files of one; `keras-dsops inspect` on the directory prints a call for each. To read "
            f"them as one set, pass a list or a glob, such as {beside if is_flat else below!r}."
        )


def _describe_unread(directories: Sequence[str]) -> str:
    """Empty only if a short search shows that they hold no records, as a folder of pictures or of logs does."""
    waiting = collections.deque((directory, directory) for directory in directories)
    for _ in range(_MOST_DIRECTORIES_SEARCHED):
        if not waiting:
            break
        top, directory = waiting.popleft()
        by_suffix = collections.defaultdict(list)
        journals.refuse_unfinished(directory, lambda name: True)
        for path, is_directory in _entries(directory):
            if is_directory:
                waiting.append((top, path))
            elif ".tfevents." not in (name := storage.name_of(path)):  # TensorBoard's logs are TFRecords too.
                by_suffix[os.path.splitext(name)[1]].append(path)
        for path in (path for paths in by_suffix.values() for path in paths[:_FILES_PROBED]):
            if starts_with_record(path) and not is_sidecar(path):
                return f"more in the directory {top!r}, such as {path!r}"
    return f"may have more in {waiting[0][0]!r}, which holds too many directories to search" if waiting else ""
