"""Refuses to look into a record whose values would take many times its size in memory. A dataset still reads it."""

from collections.abc import Collection

import numpy as np

from keras_dsops.kernels.layouts import BYTES
from keras_dsops.messages import DataError
from keras_dsops.records.framing import Run
from keras_dsops.records.names import Key
from keras_dsops.records.wire import Table

MAX_BYTES = 2**28
MAX_NUMBERS = 2**25
MAX_STRINGS = 2**20  # Each is a Python object, and so is each step of a feature list.


class OversizedError(DataError):
    def __init__(self, path: str, record: int, count: int, what: str, limit: int, advice: str = "") -> None:
        super().__init__(
            f"{path!r}, record {record} has {count:,} {what}, and the limit for looking into a record is {limit:,}. "
            + (advice or "`parsed_tfrecords` can still read it. Split it into smaller records to see its values.")
        )


def refuse_oversized(path: str, run: Run, table: Table, only: Collection[Key] | None = None) -> None:
    """With `only`, it counts just the strings and steps of those features."""
    if run.lengths.max() <= MAX_STRINGS:  # Each value takes at least a byte.
        return
    is_list = np.isin(table.column, [column for (_, is_list), column in table.columns.items() if is_list])
    strings, numbers = table.total * (table.kind == BYTES), table.total * (table.kind != BYTES)
    is_counted = only is None or np.isin(table.column, [table.columns.get(key, -1) for key in only])

    def of_each_record(counts: np.ndarray) -> np.ndarray:
        return np.bincount(table.record, counts * is_counted, len(run.lengths))

    limits = {"strings or steps": (of_each_record(np.maximum(strings, table.length * is_list)), MAX_STRINGS)}
    if only is None:
        limits |= {"numbers": (of_each_record(numbers), MAX_NUMBERS), "bytes": (run.lengths, MAX_BYTES)}
    for what, (counts, limit) in limits.items():
        if (most := int(counts.max())) > limit:
            raise OversizedError(path, run.first + run.lost + int(counts.argmax()), most, what, limit)
