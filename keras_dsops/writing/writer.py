"""Writes shards so that they appear only when all of them are whole."""

import contextlib
import io
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_dsops import storage, threads
from keras_dsops.catalog.indexing import for_each_file
from keras_dsops.messages import check_choice, check_int, listing, progress
from keras_dsops.records import naming
from keras_dsops.writing import ownership, publishing
from keras_dsops.writing.compression import Compressor
from keras_dsops.writing.encoder import Encoder, Frames
from keras_dsops.writing.rows import records_in

DEFAULT_SHARD_BYTES = 256 * 2**20

_SUFFIXES = {None: ".tfrecord", "GZIP": ".tfrecord.gz", "ZLIB": ".tfrecord.zz"}


def write_tfrecords(
    path: storage.Path,
    data: Any,
    *,
    num_shards: int | None = None,
    records_per_shard: int | None = None,
    shard_bytes: int | None = None,
    compression: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Writes `tf.train.Example`s in order, with the schema and index that `parsed_tfrecords(path)` will use.

    If it fails, no shard appears and existing files stay as they were. If it is killed while it swaps the shards,
    the next call with the same `path` puts the earlier ones back.

    >>> write_tfrecords("data/train", {"x": np.zeros((100, 28, 28), "uint8"), "y": np.arange(100)})
    ['.../data/train-00000-of-00001.tfrecord']

    Args:
        path: The start of the shards' names, or a directory for them. A name that ends like a record file
            (`.tfrecord`, `.gz`) gives that one file, unless shards are asked for.
        data: An iterable of dicts, a dict of arrays, a DataFrame, or a `tf.data.Dataset` of dicts.
            A `RecordDataset` is written record by record.
        num_shards: This many shards with equal numbers of records. It needs data of known length.
        records_per_shard: At most this many records in a shard.
        shard_bytes: At most this many uncompressed bytes in a shard. Default: 256 MiB.
        compression: `"GZIP"` or `"ZLIB"`. Default: GZIP if `path` ends in `.gz`, else none.
        overwrite: Replace the TFRecord shards that already have this name. Other files are never touched.

    Returns:
        The paths of the shards.
    """
    target = storage.normalise(path)
    if target.endswith(("/", os.sep)) or storage.is_directory(target):
        target = storage.join(target, "data")
    target = storage.absolute(target)
    compression = compression.upper() if isinstance(compression, str) else compression
    compression = compression or ("GZIP" if target.lower().endswith(".gz") else None)
    check_choice("compression", compression, _SUFFIXES)
    limits = {"num_shards": num_shards, "records_per_shard": records_per_shard, "shard_bytes": shard_bytes}
    given = [check_int(name, limit, 1, 2**62) for name, limit in limits.items() if limit is not None]
    if len(given) > 1:
        raise ValueError(f"Pass only one of {listing(limits)}.")
    has_suffix = bool(naming.RECORD_SUFFIX.search(target))
    is_one_file = has_suffix and not given
    publishing.recover(target)
    if (old := ownership.existing_shards(target)) and not overwrite:
        raise FileExistsError(f"{listing(old, 1)} already exists. Pass `overwrite=True` to replace it.")
    if is_one_file:
        ownership.check_names_are_free([target], old)

    rows, length = records_in(data)
    if num_shards and not num_shards <= (length or 0):
        raise ValueError(
            f"`num_shards={num_shards}` needs at least that many records, known in advance; `data` has "
            f"{'an unknown number' if length is None else length}. Pass `records_per_shard` or `shard_bytes`."
        )

    def limits_of(shard: int) -> tuple[float, float]:
        """The most records and bytes that it may hold."""
        if num_shards and length:
            is_last = shard == num_shards - 1
            return math.inf if is_last else length * (shard + 1) // num_shards - length * shard // num_shards, math.inf
        if records_per_shard or is_one_file:
            return records_per_shard or math.inf, math.inf
        return math.inf, shard_bytes or DEFAULT_SHARD_BYTES

    encoder, partials = Encoder(), list[str]()
    storage.make_directories(storage.parent(target))
    try:
        _write_shards(encoder.encode(rows), length, limits_of, compression, target, partials)
        if not encoder.records:
            raise ValueError("`data` has no records, so nothing was written.")
        pattern = target if has_suffix else target + _SUFFIXES[compression]
        names = (
            [target] if is_one_file else [naming.shard_name(pattern, n, len(partials)) for n in range(len(partials))]
        )
        publishing.publish(target, partials, names, encoder.finish(), old)
    except BaseException:
        for_each_file(storage.remove, partials)
        raise
    return names


@contextlib.contextmanager
def _open_shard(path: str, compression: str | None, target: str) -> Iterator[Callable[[np.ndarray], object]]:
    with storage.open_file(path, "wb", known_as=target) as file:
        if compression is None:
            yield lambda data: file.write(data.data if isinstance(file, io.IOBase) else data.tobytes())
            return
        with ThreadPoolExecutor(threads.cores()) as pool:
            compressor = Compressor(file, compression, pool)
            yield compressor.write
            compressor.finish()


def _write_shards(
    encoded: Iterator[Frames],
    length: int | None,
    limits_of: Callable[[int], tuple[float, float]],
    compression: str | None,
    target: str,
    partials: list[str],
) -> None:
    with progress("Writing", length) as advance, contextlib.ExitStack() as shard:
        records_left = bytes_left = 0.0
        for data, ends in encoded:
            first = start = 0
            while first < len(ends):
                if not records_left or ends[first] - start > bytes_left:
                    shard.close()
                    records_left, bytes_left = limits_of(len(partials))
                    partials.append(storage.temporary_name(target))
                    write = shard.enter_context(_open_shard(partials[-1], compression, target))
                # A record that is larger than a shard gets one of its own.
                fitting = int(np.searchsorted(ends, start + bytes_left, "right"))
                stop = max(int(min(fitting, first + records_left)), first + 1)
                end = int(ends[stop - 1])
                write(data[start:end])
                records_left, bytes_left = records_left - (stop - first), bytes_left - (end - start)
                first, start = stop, end
            advance(len(ends))
