"""Compares a file with its index, and says how it has changed."""

import contextlib
import itertools
from collections.abc import Generator
from typing import NoReturn

import numpy as np

from keras_dsops import storage
from keras_dsops.messages import DataError
from keras_dsops.plan.blocks import cut_at_marks
from keras_dsops.records import checksums, framing, index_store
from keras_dsops.records.index import FileIndex


def _marks_apart(index: FileIndex, size: int) -> np.ndarray:
    return index.marks[cut_at_marks(index.marks["record"], index.marks["offset"], size)]


def block_ranges(index: FileIndex, size: int) -> list[range]:
    """The records of each block that `checked_blocks` gives."""
    return [
        range(*pair) for pair in itertools.pairwise(_marks_apart(index, size)["record"].tolist()) if pair[0] < pair[1]
    ]


def checked_blocks(index: FileIndex, size: int = framing.RUN_BYTES) -> Generator[tuple[range, bytes], None, None]:
    """The file in blocks of about `size` bytes: their records' numbers and frames. Raises if one has changed."""
    marks = _marks_apart(index, size)
    with contextlib.closing(storage.open_stream(index.path, index.compression, size)) as stream:
        for (first, offset, crc_before), (stop, end, crc_after) in itertools.pairwise(marks.tolist()):
            try:
                data = stream.read(end - offset)
            except storage.InflateError:
                explain_change(index)
            if first == stop:  # These marks enclose damage.
                continue
            if checksums.extend_crc(crc_before, data) != crc_after:
                explain_change(index)
            yield range(first, stop), data


def explain_change(index: FileIndex) -> NoReturn:
    """Raises the error for a file whose bytes do not match its index."""
    with contextlib.suppress(OSError):
        if storage.stamp(index.path) == index.stamp:  # Otherwise it is rebuilt anyway, and may show a cut.
            index_store.discard(index.path)
    records, known_faults = 0, {fault.offset for fault in index.damage}
    for item in framing.scan(index.path):
        if isinstance(item, framing.Run):
            records += len(item.lengths)
        elif item.offset not in known_faults:
            raise DataError(
                f"{item} It was sound when it was indexed. For `Skip`, first call `build_index(files, beside=True)`."
            )
    loss = f", and has fewer records: {records:,} of {len(index.lengths):,}" * (records < len(index.lengths))
    raise DataError(
        f"{index.path!r} has changed since it was indexed{loss}. Build the dataset again; if its index is kept beside "
        "it, first call `build_index(files, beside=True)`."
    )
