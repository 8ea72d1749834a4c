"""Cuts records into shards, which appear only when all of them are whole."""

import collections
import contextlib
import math
import os
import re
import struct
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import numpy as np

from keras_dsops import storage, threads
from keras_dsops.catalog.indexing import for_each_file
from keras_dsops.messages import check_choice, check_int, listing, progress
from keras_dsops.records.shard_names import RECORD_SUFFIX, shard_name
from keras_dsops.schema.schema import Schema
from keras_dsops.writing import publishing
from keras_dsops.writing.frames import Frames, spool_beside

DEFAULT_SHARD_BYTES = 256 * 2**20

_BLOCK_BYTES = 2**20
_HISTORY_BYTES = 2**15
_SUFFIXES = {None: ".tfrecord", "GZIP": ".tfrecord.gz", "ZLIB": ".tfrecord.zz"}
_COMPRESSIONS = {".gz": "GZIP", ".zz": "ZLIB", ".zlib": "ZLIB"}
_OTHER_FORMAT = re.compile(
    r"\.(parquet|parq|pq|arrow|feather|orc|avro|[ct]sv|jsonl?|ndjson|txt|xlsx?|np[yz]|h5|hdf5|pkl|pickle|pt|safetensors"
    r"|sqlite|db|zip|tar|tgz|bz2|xz|zstd?|lz4|snappy)(\.(gz|zz|zlib))?$",
    re.IGNORECASE,
)


def target_of(path: storage.Path) -> str:
    """The start of the shards' names."""
    target = storage.normalise(path)
    if target.endswith(("/", os.sep)) or storage.is_directory(target):
        target = storage.join(target, "data")
    if suffix := _OTHER_FORMAT.search(target):
        raise ValueError(
            f"{target!r} is named like a file of another format, but TFRecords would be written there. Leave out "
            f"{suffix[0]!r}, or end the name in '.tfrecord'."
        )
    return storage.absolute(target)


class Destination:
    """Its arguments are those of `write_tfrecords`. They are checked before any data is read."""

    def __init__(
        self,
        path: storage.Path,
        num_shards: int | None,
        records_per_shard: int | None,
        shard_bytes: int | None,
        compression: str | None,
        overwrite: bool,
    ) -> None:
        self.target = target = target_of(path)
        compression = compression.upper() if isinstance(compression, str) else compression
        self._compression = compression or _COMPRESSIONS.get(os.path.splitext(target.lower())[1])
        check_choice("compression", self._compression, _SUFFIXES)
        limits = {"num_shards": num_shards, "records_per_shard": records_per_shard, "shard_bytes": shard_bytes}
        given = [check_int(name, limit, 1, 2**62) for name, limit in limits.items() if limit is not None]
        if len(given) > 1:
            raise ValueError(f"Pass only one of {listing(limits)}.")
        self._num_shards, self._records_per_shard, self._shard_bytes = num_shards, records_per_shard, shard_bytes
        self._has_suffix = bool(RECORD_SUFFIX.search(target))
        self._is_one_file = self._has_suffix and not given
        self._overwrite = overwrite
        publishing.recover(target)
        old = publishing.shards_to_replace(target, overwrite)
        self._access = storage.access_of(old)
        if self._is_one_file:
            publishing.check_names_are_free([target], old)

    def write(
        self, records: Iterable[Frames], length: int | None, schema: Callable[[], Schema], estimate: int | None = None
    ) -> list[str]:
        """`length` is their number, if that is known. `schema` is called once they are written."""
        storage.check_writable(storage.parent(self.target))
        if self._num_shards and length is None:  # Equal shards need the count, so the records wait on disk.
            with spool_beside(self.target) as spool:
                offsets = list(map(spool.add, _with_progress("Encoding", records, estimate)))
                return self.write(map(spool.read, offsets), spool.records, schema)
        if self._num_shards and length and length < self._num_shards:
            raise ValueError(f"`num_shards={self._num_shards}` needs at least that many records; there are {length}.")
        partials: list[str] = []
        try:
            with contextlib.closing(_with_progress("Writing", records, length or estimate)) as counted:
                self._write_shards(counted, length, partials)
            if not partials:
                raise ValueError("`data` has no records, so nothing was written.")
            names = self._names(len(partials))
            publishing.publish(self.target, partials, names, schema(), self._overwrite)
        except BaseException:
            for_each_file(storage.remove, partials)
            raise
        return names

    def _names(self, count: int) -> list[str]:
        suffix = "" if self._has_suffix else _SUFFIXES[self._compression]
        pattern = storage.sibling(self.target, storage.name_of(self.target) + suffix)
        return [self.target] if self._is_one_file else [shard_name(pattern, n, count) for n in range(count)]

    def _limits_of(self, shard: int, length: int | None) -> tuple[float, float]:
        """The most records and bytes that it may hold."""
        if (count := self._num_shards) and length:
            return math.inf if shard == count - 1 else length * (shard + 1) // count - length * shard // count, math.inf
        if self._records_per_shard or self._is_one_file:
            return self._records_per_shard or math.inf, math.inf
        return math.inf, self._shard_bytes or DEFAULT_SHARD_BYTES

    def _write_shards(self, records: Iterable[Frames], length: int | None, partials: list[str]) -> None:
        with contextlib.ExitStack() as shard:
            records_left = bytes_left = 0.0
            for data, ends in records:
                first = start = 0
                while first < len(ends):
                    if not records_left or ends[first] - start > bytes_left:
                        shard.close()
                        records_left, bytes_left = self._limits_of(len(partials), length)
                        partials.append(storage.temporary_name(self.target))
                        write = shard.enter_context(self._open_shard(partials[-1]))
                    # A record that is larger than a shard gets one of its own.
                    fitting = int(np.searchsorted(ends, start + bytes_left, "right"))
                    stop = max(int(min(fitting, first + records_left)), first + 1)
                    end = int(ends[stop - 1])
                    write(data[start:end])
                    records_left, bytes_left = records_left - (stop - first), bytes_left - (end - start)
                    first, start = stop, end

    @contextlib.contextmanager
    def _open_shard(self, path: str) -> Iterator[Callable[[np.ndarray], object]]:
        with storage.open_file(path, "wb", known_as=self.target, access=self._access) as file:
            if self._compression is None:
                yield lambda data: file.write(data.data)
                return
            with ThreadPoolExecutor(threads.cores()) as pool:
                compressor = Compressor(file, self._compression, pool)
                yield compressor.write
                compressor.finish()


def _with_progress(description: str, records: Iterable[Frames], length: int | None) -> Generator[Frames, None, None]:
    with progress(description, length) as advance:
        for frames in records:
            yield frames
            advance(len(frames.ends))


class Compressor:
    """Compresses one stream on all cores.

    Blocks are deflated apart, each knowing the end of the one before, and join into one ordinary stream. Several
    streams end to end would be simpler, but TensorFlow reads only the first of several ZLIB streams.
    """

    def __init__(self, file: BinaryIO, compression: str, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool, self._is_gzip = file, pool, compression == "GZIP"
        self._waiting: collections.deque[Future[bytes]] = collections.deque()
        self._history, self._size, self._checksum = b"", 0, 0 if self._is_gzip else 1
        # The format's magic and method, and no flags, time or named system.
        file.write(b"\x1f\x8b\x08" + bytes(6) + b"\xff" if self._is_gzip else b"\x78\x9c")

    def write(self, data: np.ndarray) -> None:
        for start in range(0, len(data), _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES].data
            self._waiting.append(self._pool.submit(_deflate, block, self._history))
            self._history, self._size = bytes(block[-_HISTORY_BYTES:]), self._size + len(block)
            self._checksum = (zlib.crc32 if self._is_gzip else zlib.adler32)(block, self._checksum)
            self._write_all_but(2 * threads.cores())

    def finish(self) -> None:
        self._write_all_but(0)
        self._file.write(zlib.compressobj(wbits=-zlib.MAX_WBITS).flush())  # An empty last block.
        if self._is_gzip:
            self._file.write(struct.pack("<II", self._checksum, self._size % 2**32))
        else:
            self._file.write(struct.pack(">I", self._checksum))

    def _write_all_but(self, count: int) -> None:
        while len(self._waiting) > count:
            self._file.write(self._waiting.popleft().result())


def _deflate(block: memoryview, history: bytes) -> bytes:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=history)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)
