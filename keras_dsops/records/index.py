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


def _ends_of(run: Run) -> np.ndarray:
    """The offset in the file at which each frame ends."""
    return run.starts + run.lengths + (run.offset + checksums.FRAME_OVERHEAD - checksums.HEADER_BYTES)


class IndexBuilder:
    """Collects what `framing.scan` yields. Given `edges`, the scan saves it some reads.

    A mark goes at the end of each run, and within it about every `spacing` bytes. Marks decide the blocks, and so the
    order of an epoch, so where they go never changes.
    """

    def __init__(self, path: str, file_stat: storage.FileStat | None = None) -> None:
        self._path, self._file_stat, self.edges = path, file_stat or storage.file_stat(path), storage.Edges()
        self._spacing = min(max(self._file_stat.size // 256, 512), 2**18)
        self._marks = [(0, 0, 0)]
        self._end = self._marks[0]  # What a mark after the last record would be.
        self._run_offset = 0
        self._lengths = [np.zeros(0, np.uint8)]
        self._damage: list[Damage] = []
        self._first_checksum: int | None = None

    def add(self, item: Run | Damage) -> None:
        """For a scan with runs of the usual size."""
        if isinstance(item, Damage):
            self._damage.append(item)
            return
        self._end_run()
        if item.offset != self._end[1]:
            self._end = (item.first, item.offset, self._end[2])
            self._end_run()
        self._extend(item, _ends_of(item), 0, len(item.lengths))

    def add_smaller(self, run: Run) -> None:
        """For a scan of a sound file with smaller runs. The marks go where runs of the usual size would put them."""
        ends, done = _ends_of(run), 0
        while done < len(ends):
            # A run takes the records that end within its size, or else one that is larger than that.
            stop = int(np.searchsorted(ends, self._run_offset + framing.RUN_BYTES, "right"))
            stop = max(stop, done + (self._end[1] == self._run_offset))
            if stop > done:
                self._extend(run, ends, done, stop)
            if (done := stop) < len(ends):
                self._end_run()

    def _extend(self, run: Run, ends: np.ndarray, first: int, stop: int) -> None:
        """Takes in these records of the run."""
        _, offset, value = self._end
        origin, spacing = self._run_offset, self._spacing
        if not run.offset:
            self._first_checksum = int.from_bytes(run.data[ends[0] - 4 : ends[0]].tobytes(), "little")
        # A record gets a mark if it is the first to end at or beyond a multiple of the spacing.
        multiples = np.arange(origin + ((offset - origin) // spacing + 1) * spacing, ends[stop - 1] + 1, spacing)
        for record in dict.fromkeys(np.searchsorted(ends, multiples).tolist()):
            end = int(ends[record])
            value = checksums.extend_crc(value, run.data[offset - run.offset : end - run.offset])
            self._marks.append((run.first + record + 1, offset := end, value))
        end = int(ends[stop - 1])
        self._end = (
            run.first + stop,
            end,
            checksums.extend_crc(value, run.data[offset - run.offset : end - run.offset]),
        )
        lengths = run.lengths[first:stop]
        self._lengths.append(lengths.astype(np.min_scalar_type(lengths.max())))

    def _end_run(self) -> None:
        if self._marks[-1] != self._end:
            self._marks.append(self._end)
        self._run_offset = self._end[1]

    def finish(self, contents: Any) -> FileIndex:
        self._end_run()
        if (edges := self.edges).size == self._file_stat.size:
            crcs, compression = (
                (checksums.crc(edges.head), checksums.crc(edges.tail)),
                framing.compression_of(edges.head),
            )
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
