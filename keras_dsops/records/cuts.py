"""Notices a file that has lost its end. If it was cut between two records, only an earlier index shows that."""

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums, index_store
from keras_dsops.records.framing import Damage
from keras_dsops.records.index import FileIndex


def find_cut(new: FileIndex) -> Damage | None:
    for beside in (True, False):
        old = index_store.load(new.path, beside=beside)
        if old and old.stamp == new.stamp and len(old.lengths) == len(new.lengths):
            return None
        if old and _is_start_of(old, new):
            count, lost = len(new.lengths), sum(fault.lost or 0 for fault in inner_damage(new))
            cause = (
                f"the file is cut short: it had {len(old.lengths):,} records when indexed, and now has {count:,}; "
                f"restore it, or if that is intended, call `build_index(files{', beside=True' * beside})`"
            )
            return Damage(new.path, count + lost, int(new.marks["offset"][-1]), cause, len(old.lengths) - count)
    return None


def inner_damage(index: FileIndex) -> list[Damage]:
    """The faults before its last sound record."""
    return [fault for fault in index.damage if fault.offset < index.marks["offset"][-1]]


def may_be_cut(path: str) -> bool:
    """A quick look, for a file that would otherwise not be indexed."""
    for old in filter(None, (index_store.load(path, beside=beside) for beside in (True, False))):
        if (stamp := storage.stamp(path)) == old.stamp:
            return False
        if stamp.size < old.stamp.size and (
            stamp.size < storage.EDGE_BYTES
            or checksums.crc(storage.read_file(path, size=storage.EDGE_BYTES)) == old.edges[0]
        ):
            return True
    return False


def _is_start_of(old: FileIndex, new: FileIndex) -> bool:
    """Not so a shorter file that was written in its place, even if its records have the same lengths."""
    count = len(new.lengths)
    if count >= len(old.lengths) or not np.array_equal(old.lengths[:count], new.lengths):
        return False
    if any(fault.lost is None for fault in new.damage):
        return False
    if new.stamp.size >= storage.EDGE_BYTES and new.edges[0] != old.edges[0]:
        return False
    if len({old.first_checksum, new.first_checksum} - {None}) > 1:
        return False
    _, offset, crc = old.marks[old.marks["offset"] <= new.marks["offset"][-1]][-1].tolist()
    return bool(inner_damage(new)) or checksums.crc_of_start(new.path, new.compression, offset) == crc
