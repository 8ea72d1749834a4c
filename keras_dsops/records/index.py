"""The index of one file: record lengths, running checksums, damage and a summary of its contents."""

import dataclasses
import json
from typing import Any

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums, framing
from keras_dsops.records.framing import Damage, Run

VERSION = 1

# A mark is a record boundary with the CRC of all sound bytes before it, so that the bytes between any two
# marks can be checked in one call. Two marks with the same record number enclose damage.
MARK = np.dtype([("record", "<i8"), ("offset", "<i8"), ("crc", "<u4")])

_EDGE_BYTES = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class FileIndex:
    path: str
    stamp: storage.Stamp
    edges: tuple[int, int]
    compression: str
    lengths: np.ndarray
    marks: np.ndarray
    damage: tuple[Damage, ...]
    contents: Any

    def to_bytes(self) -> bytes:
        header = {
            "version": VERSION,
            "stamp": self.stamp,
            "edges": self.edges,
            "compression": self.compression,
            "marks": len(self.marks),
            "length_type": self.lengths.dtype.str,
            "damage": [dataclasses.astuple(damage)[1:] for damage in self.damage],
            "contents": self.contents,
        }
        return checksums.frame(json.dumps(header).encode() + b"\n" + self.marks.tobytes() + self.lengths.tobytes())

    @classmethod
    def from_bytes(cls, path: str, data: bytes) -> "FileIndex | None":
        """`None` if the index is torn or of another version."""
        if not checksums.has_sound_payload(data):
            return None
        line, _, arrays = data[checksums.HEADER_BYTES : -4].partition(b"\n")
        header = json.loads(line)
        if header["version"] != VERSION:
            return None
        marks = np.frombuffer(arrays, MARK, header["marks"])
        return cls(
            path,
            storage.Stamp(*header["stamp"]),
            tuple(header["edges"]),
            header["compression"],
            np.frombuffer(arrays, header["length_type"], offset=marks.nbytes),
            marks,
            tuple(Damage(path, *fields) for fields in header["damage"]),
            header["contents"],
        )


def edge_checksums(path: str, size: int) -> tuple[int, int]:
    """Identifies a file that was copied, and so has a new stamp."""
    head = storage.read_file(path, 0, _EDGE_BYTES)
    return checksums.crc(head), checksums.crc(storage.read_file(path, max(size - _EDGE_BYTES, 0), _EDGE_BYTES))


class IndexBuilder:
    """Collects what `framing.scan` yields."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp = storage.stamp(path)
        self._spacing = min(max(self._stamp.size // 256, 512), 2**18)
        self._marks = [(0, 0, 0)]
        self._lengths = [np.zeros(0, np.uint8)]
        self._damage: list[Damage] = []

    def add(self, item: Run | Damage) -> None:
        if isinstance(item, Damage):
            self._damage.append(item)
            return
        _, offset, value = self._marks[-1]
        if item.offset != offset:
            self._marks.append((item.first, item.offset, value))
        ends = item.starts + item.lengths + 4
        last_records = np.append(np.flatnonzero(np.diff(ends // self._spacing, prepend=0)[:-1]), len(ends) - 1)
        start = 0
        for record, end in zip(last_records.tolist(), ends[last_records].tolist(), strict=True):
            value = checksums.extend_crc(value, item.data[start:end])
            self._marks.append((item.first + record + 1, item.offset + end, value))
            start = end
        self._lengths.append(item.lengths.astype(np.min_scalar_type(item.lengths.max())))

    def finish(self, contents: Any) -> FileIndex:
        return FileIndex(
            self._path,
            self._stamp,
            edge_checksums(self._path, self._stamp.size),
            framing.detect_compression(self._path),
            np.concatenate(self._lengths),
            np.array(self._marks, MARK),
            tuple(self._damage),
            contents,
        )
