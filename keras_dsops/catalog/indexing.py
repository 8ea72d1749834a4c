"""Builds indexes, and decides when a stored one will do."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keras_dsops import storage
from keras_dsops.messages import DataError, progress, warn
from keras_dsops.records import framing, index_store, naming, wire
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.index import FileIndex, IndexBuilder, edge_checksums
from keras_dsops.records.survey import Survey

AUTO_INDEX_BYTES = 8 * 2**30
MAX_FAULTS_PER_FILE = 100_000

_REMOTE_THREADS = 16
_Result = TypeVar("_Result")


def build_index(files: naming.Files, *, beside: bool = False) -> int:
    """Reads and checks the files once, so that later runs know their length and can seek in them.

    `parsed_tfrecords` does this by itself for up to 8 GiB of local data. Damage is an error.

    >>> build_index("data/train-*", beside=True)

    Args:
        files: As for `parsed_tfrecords`.
        beside: Keep the index next to the data, for other machines, and not in the user's cache.

    Returns:
        The number of records.
    """
    found = naming.resolve(files)
    if beside:
        indexes = scan_files(found, "Indexing")
        for index in indexes:
            index_store.save(index, beside=True)
            index_store.discard(index.path)
    else:
        for path in found:
            if (old := index_store.load(path, beside=False)) and old.stamp != storage.stamp(path):
                index_store.discard(path)
        indexes = [index for index in find_indexes(found, True) if index]
    for index in indexes:
        if index.damage:
            raise index.damage[0].error()
    return sum(len(index.lengths) for index in indexes)


def for_each_file(function: Callable[[str], _Result], files: Sequence[str], local_threads: int = 1) -> list[_Result]:
    """Many threads hide the latency of remote files; on local ones they would fight for the interpreter."""
    threads = local_threads if all(map(storage.is_local, files)) else _REMOTE_THREADS
    if threads == 1:
        return [function(path) for path in files]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, files))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def find_indexes(files: Sequence[str], build: bool | str) -> list[FileIndex | None]:
    """An index for every file, or else for none. `build` is `True`, `False` or `"auto"`."""
    indexes = dict(zip(files, for_each_file(_fresh_index, files), strict=True))

    def missing() -> list[str]:
        return [path for path, index in indexes.items() if index is None]

    def is_quick() -> bool:
        local = all(map(storage.is_local, missing()))
        return local and sum(storage.stamp(path).size for path in missing()) <= AUTO_INDEX_BYTES

    if not (build and is_quick()):
        indexes.update(zip(missing(), for_each_file(_copied_index, missing()), strict=True))
    if missing() and not (build is True or (build and is_quick())):
        _refuse_shrunken(missing())
        return [None] * len(files)
    failures: list[Exception] = []
    indexes.update(zip(missing(), scan_files(missing(), "Indexing", lambda new: _keep(new, failures)), strict=True))
    if failures:
        warn(
            f"Cannot save the index in {index_store.cache_directory()!r} ({failures[0]}), so it is rebuilt on "
            "every run. Set KERAS_DSOPS_CACHE to a writable directory."
        )
    return [indexes[path] for path in files]


def scan_files(
    files: Sequence[str], activity: str, then: Callable[[FileIndex], FileIndex] = lambda index: index
) -> list[FileIndex]:
    sizes = dict(zip(files, (stamp.size for stamp in for_each_file(storage.stamp, files)), strict=True))
    if files:
        wire.reuse_temporaries()
    with progress(activity, sum(sizes.values())) as advance:

        def scan(path: str) -> FileIndex:
            left = sizes[path]

            def items() -> Iterable[Run | Damage]:
                nonlocal left
                for item in framing.scan(path):
                    # Runs are uncompressed bytes, so for a compressed file the bar gets ahead and then waits.
                    step = min(len(item.data), left) if isinstance(item, Run) else 0
                    left -= step
                    advance(step)
                    yield item

            return then(index_of(path, items()))

        return for_each_file(scan, files, local_threads=2)


def survey_run(run: Run) -> Survey:
    return Survey.of(wire.tabulate(run.data, run.starts, run.lengths))


def index_of(path: str, items: Iterable[Run | Damage]) -> FileIndex:
    builder, survey, faults = IndexBuilder(path), Survey(), 0
    for item in items:
        if isinstance(item, Run):
            survey.add(survey_run(item))
        elif (faults := faults + 1) > MAX_FAULTS_PER_FILE:
            builder.add(dataclasses.replace(item, cause=f"over {MAX_FAULTS_PER_FILE:,} faults so far", lost=None))
            break
        builder.add(item)
    return builder.finish(survey.to_json())


def _fresh_index(path: str) -> FileIndex | None:
    stamp = storage.stamp(path)
    stored = (index_store.load(path, beside=beside) for beside in (False, True))
    return next((index for index in stored if index and index.stamp == stamp), None)


def _copied_index(path: str) -> FileIndex | None:
    """An index that was copied along with its file. Its checksums still guard every read."""
    index, stamp = index_store.load(path, beside=True), storage.stamp(path)
    if index and index.stamp.size == stamp.size and index.edges == edge_checksums(path, stamp.size):
        return dataclasses.replace(index, stamp=stamp)
    return None


def _refuse_shrunken(files: Sequence[str]) -> None:
    """Streaming would not notice that a file has lost whole records since it was indexed."""

    def check(path: str) -> None:
        old = index_store.load(path, beside=True)
        if old and (size := storage.stamp(path).size) < old.stamp.size:
            raise DataError(
                f"{path!r} is cut short: it had {old.stamp.size:,} bytes when indexed, and now has {size:,}. "
                "Restore it; if that is intended, call `build_index(files, beside=True)`."
            )

    for_each_file(check, files)


def _keep(index: FileIndex, failures: list[Exception]) -> FileIndex:
    if cut := index_store.find_cut(index_store.load(index.path, beside=True), index):
        cause = f"{cut.cause}; if that is intended, call `build_index(files, beside=True)`"
        index = dataclasses.replace(index, damage=(dataclasses.replace(cut, cause=cause),))
    elif cut := index_store.find_cut(index_store.load(index.path, beside=False), index):
        # The old index stays, as the only evidence.
        if index.damage:
            return dataclasses.replace(index, damage=(cut,))
        warn(f"{cut} Restore it; if that is intended, call `build_index(files)`.")
        return index
    try:
        index_store.save(index, beside=False)
    except index_store.FILE_ERRORS as error:
        failures.append(error)
    return index
