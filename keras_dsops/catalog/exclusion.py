"""Applies `on_error` to records whose columns show a fault."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from keras_dsops.catalog.columns import Catalog, Part
from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.shards import Shard
from keras_dsops.records.checksums import FRAME_OVERHEAD
from keras_dsops.records.extraction import ColumnKey
from keras_dsops.records.framing import Damage

# From a part to its rows that are at fault, each once and with the cause.
Faults = Callable[[Part], Iterable[tuple[int, str]]]


def without_faults(
    catalog: Catalog, log: FaultLog, keys: Collection[ColumnKey], faults: Faults, shards: Sequence[Shard]
) -> Sequence[Shard]:
    checked = []
    for shard in shards:
        excluded = shard.excluded.tolist()
        for part in catalog.parts(shard, keys):
            records = part.stored.start + np.flatnonzero(part.is_kept)
            for row, cause in faults(part):
                log.add(_fault(shard, int(records[row]), cause))
                excluded.append(int(records[row]))
        checked.append(dataclasses.replace(shard, excluded=np.array(sorted(excluded), np.int64)))
    return checked


def _fault(shard: Shard, record: int, cause: str) -> Damage:
    index = shard.indexed
    first, offset, _ = index.marks[np.searchsorted(index.marks["record"], record, "right") - 1].tolist()
    offset += int(index.lengths[first:record].sum(dtype=np.int64)) + (record - first) * FRAME_OVERHEAD
    return Damage(shard.path, int(shard.numbers_in_file(np.array([record]))[0]), offset, cause)
