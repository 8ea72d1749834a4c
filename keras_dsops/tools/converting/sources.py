"""What every input of `convert` gives.

MERGED: Keeps a conversion from mixing two versions of its source.

MERGED: `--skip`: how much of a source may be left out.

MERGED: Keeps the new shards out of what they are made from.

MERGED: The files in a directory and below it.

MERGED: TFRecord files. Their records are copied as they are, whatever they hold.
"""

import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dsops import storage
from keras_dsops.catalog import indexing
from keras_dsops.catalog.indexing import for_each_file
from keras_dsops.catalog.inference import stored_schema
from keras_dsops.messages import DataError, counted
from keras_dsops.records import framing, naming
from keras_dsops.records.checksums import FRAME_OVERHEAD
from keras_dsops.records.shard_names import set_path, shard_name
from keras_dsops.schema.schema import Schema
from keras_dsops.writing.frames import Frames

_CLUTTER = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "ehthumbs.db", "__pycache__", "_keras_dsops"}
_CLUTTER |= {name.lower() for name in storage.SYSTEM_DIRECTORIES}


class Input(NamedTuple):
    """Some records to write.

    Attributes:
        files: Those that a write could replace.
        length: The number of records, if it is known; `estimate` is for the progress bar if not.
        schema, left_out: Complete once `records` is read. The second has a path and a cause for each, and
            grows as they are found.
    """

    files: list[str]
    records: Iterable[Frames]
    length: int | None
    schema: Callable[[], Schema]
    left_out: list[tuple[str, str]]
    estimate: int | None = None


def is_clutter(name: str) -> bool:
    """Whether a system or a tool made this file or folder."""
    return name.startswith(".") or name.lower() in _CLUTTER or name.endswith((":Zone.Identifier", "_$folder$"))


class Snapshot:
    """The state of some files. It is taken before anything is read from them."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files, self._file_stats = files, _stats_of(files)

    def guarding(self, records: Iterable[Frames]) -> Iterator[Frames]:
        """Raises at their end if a file has changed, which is before any new shard appears."""
        try:
            yield from records
        except (OSError, ValueError):
            self._check()  # A change may look like damage.
            raise
        self._check()

    def _check(self) -> None:
        for path, before, now in zip(self._files, self._file_stats, _stats_of(self._files), strict=True):
            if now != before:
                raise DataError(
                    f"{path!r} changed while it was converted, so nothing was written. Convert it again once it is "
                    "finished."
                )


@storage.listing_once()
def _stats_of(files: Sequence[str]) -> list[storage.FileStat | None]:
    def file_stat(path: str) -> storage.FileStat | None:
        try:
            return storage.file_stat(path)
        except OSError:  # Reading it gives the cause.
            return None

    storage.forget()
    storage.look_up(files)
    return for_each_file(file_stat, files)


_FAULTS_SHOWN = 5


def records_within_limit(source: Input, most_skipped: int) -> Iterator[Frames]:
    """Raises as soon as more than `most_skipped` are known to be left out, so that no shard appears."""
    _check(source.left_out, most_skipped)
    for frames in source.records:
        _check(source.left_out, most_skipped)
        yield frames
    _check(source.left_out, most_skipped)


def _check(left_out: list[tuple[str, str]], most_skipped: int) -> None:
    if len(left_out) > most_skipped:
        examples = "".join(f"\n  {path!r}: {cause}." for path, cause in sorted(left_out)[:_FAULTS_SHOWN])
        raise DataError(
            f"At least {counted(len(left_out), 'file')} of the source cannot be used, such as:{examples}\n"
            f"Repair or remove them. To leave out up to N, pass `--skip N`, such as `--skip {len(left_out)}`."
        )


def refuse_overlap(entries: Sequence[str], source: Input, target: str) -> None:
    """A new file in a source's directory, or under its name or glob, would change what the source gives."""

    def real(path: str) -> str:
        return os.path.realpath(path) if storage.is_local(path) else path.rstrip("/")

    def set_names(path: str) -> set[str]:
        return {set_path(real(path)), set_path(storage.join(real(storage.parent(path)), storage.name_of(path)))}

    inside = [entry for entry in entries if real(target).startswith(storage.join(real(entry), ""))]
    future = [target, *(shard_name(target + suffix, 0, 1) for suffix in ("", ".tfrecord", ".tfrecord.gz"))]
    globs = [storage.absolute(entry) for entry in entries if not storage.exists(entry)]
    inside += [glob for glob in globs for name in future if pathlib.PurePath(name).match(glob)]
    records = [path for path in source.files if set_names(path) & set_names(target)]
    if inside or records:
        raise ValueError(f"Writing {target!r} would change the source {[*inside, *records][0]!r}. Write elsewhere.")


def files_under(root: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Sorted. It follows links, and passes over each file or directory whose name is not wanted."""
    first_path_to: dict[str, str] = {}

    def walk(directory: str, level: int) -> Iterator[str]:
        storage.check_depth(directory, level)
        if storage.is_local(directory):
            _refuse_second_visit(directory, first_path_to)
        for name in filter(is_wanted, storage.names_in(directory)):
            path = storage.join(directory, name)
            yield from walk(path, level + 1) if storage.is_directory(path) else [path]

    return walk(root, 0)


def _refuse_second_visit(directory: str, first_path_to: dict[str, str]) -> None:
    real, home = os.path.realpath(directory), os.path.realpath(os.path.dirname(directory))
    # Noticed at once, since a link to `/` would lead through the whole disk before it came back.
    if first_path_to and os.path.join(home, "").startswith(os.path.join(real, "")):
        raise ValueError(f"{directory!r} links to {real!r}, which holds it, so it has no end. Remove the link.")
    if (first := first_path_to.setdefault(real, directory)) != directory:
        raise ValueError(
            f"{first!r} and {directory!r} are the same folder, so its files would be converted twice. Remove the link."
        )


def tfrecord_input(entries: Sequence[str], most_skipped: int) -> Input:
    files, left_out = naming.resolve(entries), list[tuple[str, str]]()
    snapshot = Snapshot(files)
    schema, indexes = stored_schema(files), indexing.find_indexes(files, False)

    def records() -> Iterator[Frames]:
        lost = 0
        for item in (item for path in files for item in framing.scan(path)):
            if isinstance(item, framing.Run):
                yield Frames(item.data.copy(), np.cumsum(item.lengths + FRAME_OVERHEAD))
            elif item.lost is None:
                raise DataError(str(item))
            elif (lost := lost + item.lost) > most_skipped:
                raise DataError(f"{item} To leave out up to N damaged records, pass `--skip N`.")
            else:
                left_out.append((item.path, f"record {item.record}: {item.cause}"))

    estimate = sum(len(index.lengths) for index in indexes if index) if all(indexes) else None
    return Input(files, snapshot.guarding(records()), None, lambda: schema, left_out, estimate)
