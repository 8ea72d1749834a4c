"""The index of one file: record lengths, running checksums, damage and a summary of its contents."""

import dataclasses
import json
from typing import Any

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums, framing
from keras_dsops.records.framing import Damage, Run
from keras_dsops.storage import EDGE_BYTES
from keras_dsops.storage.text import parse_json

VERSION = 2

# A mark is a record boundary with the CRC of all sound bytes before it, so that the bytes between any two
# marks can be checked in one call. Two marks with the same record number enclose damage.
MARK = np.dtype([("record", "<i8"), ("offset", "<i8"), ("crc", "<u4")])


@dataclasses.dataclass(frozen=True, eq=False)
class FileIndex:
    path: str
    file_stat: storage.FileStat
    edges: tuple[int, int]
    compression: str
    lengths: np.ndarray
    marks: np.ndarray
    damage: tuple[Damage, ...]
    contents: Any  # Its `FeatureCounts`, as JSON.
    first_checksum: int | None = None  # As `framing.first_checksum` gives it, if the first record is sound.

    def to_bytes(self) -> bytes:
        header = {
            "version": VERSION,
            "stamp": self.file_stat,
            "edges": self.edges,
            "compression": self.compression,
            "marks": len(self.marks),
            "length_type": self.lengths.dtype.str,
            "damage": [dataclasses.astuple(damage)[1:] for damage in self.damage],
            "contents": self.contents,
            "first_checksum": self.first_checksum,
        }
        return checksums.frame(json.dumps(header).encode() + b"\n" + self.marks.tobytes() + self.lengths.tobytes())

    @classmethod
    def from_bytes(cls, path: str, data: bytes) -> "FileIndex | None":
        """`None` if the index is torn or of another version."""
        if not checksums.has_sound_payload(data):
            return None
        line, _, arrays = data[checksums.HEADER_BYTES : -4].partition(b"\n")
        header = parse_json(line)
        if header["version"] != VERSION:
            return None
        marks = np.frombuffer(arrays, MARK, header["marks"])
        return cls(
            path,
            storage.FileStat(*header["stamp"]),
            tuple(header["edges"]),
            header["compression"],
            np.frombuffer(arrays, header["length_type"], offset=marks.nbytes),
            marks,
            tuple(Damage(path, *fields) for fields in header["damage"]),
            header["contents"],
            header.get("first_checksum"),
        )


def edge_checksums(path: str, size: int) -> tuple[int, int]:
    """Identifies a file that was copied, and so has a new `FileStat`."""
    head, tail = (storage.read_file(path, start, EDGE_BYTES) for start in (0, max(size - EDGE_BYTES, 0)))
    return checksums.crc(head), checksums.crc(tail)


class IndexBuilder:
    """Collects what `framing.scan` yields. Given `edges`, the scan saves it some reads.

    A mark goes at the end of each run, and within it about every `spacing` bytes. Marks decide the blocks, and so the
    order of an epoch, so where they go never changes.
    """

    def __init__(self, path: str) -> None:
        self._path, self._file_stat, self.edges = path, storage.file_stat(path), storage.Edges()
        self._spacing = min(max(self._file_stat.size // 256, 512), 2**18)
        self._marks = [(0, 0, 0)]
        self._lengths = [np.zeros(0, np.uint8)]
        self._damage: list[Damage] = []
        self._first_checksum: int | None = None

    def add(self, item: Run | Damage) -> None:
        """For a scan with runs of the usual size."""
        if isinstance(item, Damage):
            self._damage.append(item)
            return
        ends = item.starts + item.lengths + (checksums.FRAME_OVERHEAD - checksums.HEADER_BYTES)  # Within the run.
        if not item.offset:
            self._first_checksum = int.from_bytes(item.data[ends[0] - 4 : ends[0]].tobytes(), "little")
        self._lengths.append(item.lengths.astype(np.min_scalar_type(item.lengths.max())))
        self._add_marks(item, ends)

    def _add_marks(self, run: Run, ends: np.ndarray) -> None:
        _, offset, crc = self._marks[-1]
        if run.offset != offset:  # Damage lies between.
            self._marks.append((run.first, run.offset, crc))
        # A record gets a mark if it is the first to end at or beyond a multiple of the spacing, or is the last.
        marked = np.searchsorted(ends, np.arange(self._spacing, ends[-1] + 1, self._spacing)).tolist()
        start = 0
        for record in dict.fromkeys([*marked, len(ends) - 1]):
            end = int(ends[record])
            crc, start = checksums.extend_crc(crc, run.data[start:end]), end
            self._marks.append((run.first + record + 1, run.offset + end, crc))

    def finish(self, contents: Any) -> FileIndex:
        if self.edges.size == self._file_stat.size:
            crcs = checksums.crc(self.edges.head), checksums.crc(self.edges.tail)
            compression = framing.compression_of(self.edges.head)
        else:
            crcs, compression = edge_checksums(self._path, self._file_stat.size), framing.detect_compression(self._path)
        return FileIndex(
            self._path,
            self._file_stat,
            crcs,
            compression,
            np.concatenate(self._lengths),
            np.array(self._marks, MARK),
            tuple(self._damage),
            contents,
            self._first_checksum,
        )
