"""Lists the features of many serialized Examples and SequenceExamples at once.

Protobuf takes longer to visit every feature from Python than TensorFlow takes for an epoch. This walks the
wire format of all records in step, with NumPy, so that every record can be checked and not just a sample.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

# The field numbers in `tf.train.Feature`.
UNSET, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = ("unset", "bytes", "float32", "int64")

_FIRST, _SECOND = 0x0A, 0x12
_LIST_TYPES = {BYTES: tf.train.BytesList, FLOAT: tf.train.FloatList, INT64: tf.train.Int64List}
_MAX_KEY_BYTES = 4096
_ODD_CONSTANT = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """One row for each feature of each record. For a feature list, the counts are those of its steps.

    `keys[column[i]]` is the name, and whether it is a feature list. `foreign` marks the records that are
    neither an Example nor a SequenceExample; they have no rows.
    """

    keys: list[tuple[str, bool]]
    foreign: np.ndarray
    record: np.ndarray
    column: np.ndarray
    kind: np.ndarray
    fewest: np.ndarray
    most: np.ndarray


class _Spans(NamedTuple):
    """Byte ranges, with the record that each lies in."""

    record: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def select(self, which: np.ndarray) -> "_Spans":
        return _Spans(self.record[which], self.start[which], self.stop[which])


def tabulate(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> Table:
    walker = _Walker(data, len(starts))
    sections, tags, _ = walker.repeated(_Spans(np.arange(len(starts)), starts, starts + lengths), _SECOND)
    keys: list[tuple[str, bool]] = []
    parts = []
    for is_list in (False, True) if _SECOND in tags else (False,):
        entries, _, _ = walker.repeated(sections.select(tags == (_SECOND if is_list else _FIRST)), _FIRST)
        names, values = walker.split_entries(entries)
        column, found = walker.identify(names)
        counts = walker.count_steps(values) if is_list else walker.count_values(values)
        rows: tuple[np.ndarray, ...] = (values.record, column + len(keys), *counts)
        keys += [(name, is_list) for name in found]
        parts.append(_last_of_repeats(rows, values.start))
    rows = parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts, strict=True)))
    if walker.foreign.any():
        rows = tuple(array[~walker.foreign[rows[0]]] for array in rows)
    return Table(keys, walker.foreign, *rows)


def reuse_temporaries() -> None:
    """Call before many `tabulate`s, whose arrays glibc would otherwise return to the system and fault in again.

    It keeps freed blocks that are smaller than the largest it has seen freed, up to 32 MiB.
    """
    np.empty(2**24, np.uint8)


def _last_of_repeats(rows: tuple[np.ndarray, ...], position: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of a key that a record holds twice, the later value counts."""
    pairs = rows[1] * (rows[0].max(initial=0) + 1) + rows[0]
    is_dense = pairs.max(initial=0) < 4 * len(pairs)
    if np.bincount(pairs).max() == 1 if is_dense else np.diff(np.sort(pairs)).all():
        return rows
    order = np.lexsort((position, pairs))
    kept = order[np.diff(pairs[order], append=-1) != 0]
    return tuple(array[kept] for array in rows)


def _number_distinct(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each hash's number among the distinct ones, and a position for each of those. Sorts only on a clash."""
    slots = (hashes * np.uint64(_ODD_CONSTANT) >> np.uint64(48)).view(np.int64)
    table = np.full(2**16, -1)
    table[slots] = np.arange(len(slots))
    used = np.flatnonzero(table >= 0)
    sample = table[used]
    table[used] = np.arange(len(used))
    numbers = table.take(slots)
    clashes = np.flatnonzero(hashes[sample].take(numbers) != hashes)
    _, first, inverse = np.unique(hashes[clashes], return_index=True, return_inverse=True)
    numbers[clashes] = len(sample) + inverse
    return numbers, np.append(sample, clashes[first])


class _Walker:
    def __init__(self, data: bytes, records: int) -> None:
        self._data = data + bytes(64 - len(data) % 64 + 64)
        self._bytes = np.frombuffer(self._data, np.uint8)
        self.foreign = np.zeros(records, bool)

    def _reject(self, spans: _Spans, wrong: np.ndarray) -> None:
        if wrong.any():
            self.foreign[spans.record[wrong]] = True

    def _field(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tag, start and stop of the length-delimited field at each position."""
        size = self._bytes[1:].take(position, mode="clip").astype(np.int64)
        start = position + 2
        longer = np.flatnonzero(size > 127)
        for shift in (7, 14, 21, 28):
            if not len(longer):
                break
            byte = self._bytes.take(start[longer], mode="clip").astype(np.int64)
            size[longer] += (byte - 1) << shift
            start[longer] += 1
            longer = longer[byte > 127]
        return self._bytes.take(position, mode="clip"), start, start + size

    def repeated(self, messages: _Spans, other_tag: int) -> tuple[_Spans, np.ndarray, np.ndarray]:
        """All fields of the messages, their tags, and the message that each is in."""
        owner = np.flatnonzero(messages.start < messages.stop)
        position, end = messages.start[owner], messages.stop[owner]
        found = [(owner[:0], position[:0], position[:0], self._bytes[:0])]
        while len(owner):
            tag, start, position = self._field(position)
            sound = ((tag == _FIRST) | (tag == other_tag)) & (position <= end)
            if not sound.all():
                self.foreign[messages.record[owner[~sound]]] = True
                owner, tag, start, position, end = (a[sound] for a in (owner, tag, start, position, end))
            found.append((owner, start, position, tag))
            more = position < end
            if not more.all():
                owner, position, end = owner[more], position[more], end[more]
        owner, start, stop, tag = map(np.concatenate, zip(*found, strict=True))
        return _Spans(messages.record[owner], start, stop), tag, owner

    def split_entries(self, entries: _Spans) -> tuple[_Spans, _Spans]:
        """The key and the value of each map entry."""
        tag, *key = self._field(entries.start)
        next_tag, *value = self._field(key[1])
        sound = (value[1] == entries.stop) & (tag == _FIRST) & (next_tag == _SECOND)
        if sound.all():
            return _Spans(entries.record, *key), _Spans(entries.record, *value)
        swapped = (value[1] == entries.stop) & (tag == _SECOND) & (next_tag == _FIRST)
        sound |= swapped
        self._reject(entries, ~sound)
        keys, values = np.where(swapped, value, key), np.where(swapped, key, value)
        return _Spans(entries.record, *keys).select(sound), _Spans(entries.record, *values).select(sound)

    def identify(self, names: _Spans) -> tuple[np.ndarray, list[str]]:
        """Numbers the distinct names, by a 64-bit hash."""
        words = np.ndarray((len(self._data) - 7,), "<u8", self._data, strides=(1,))
        masks = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
        left = names.stop - names.start
        self._reject(names, left > _MAX_KEY_BYTES)
        hashes = left.astype(np.uint64) << np.uint64(56)
        for done in range(0, min(left.max(initial=0), _MAX_KEY_BYTES), 8):
            active = np.flatnonzero(left > done) if done else slice(None)
            mixed = hashes[active] * np.uint64(_ODD_CONSTANT if done else 1)
            mixed ^= mixed >> np.uint64(29)
            mixed += words[names.start[active] + done] & masks.take(left[active] - done, mode="clip")
            hashes[active] = mixed
        column, sample = _number_distinct(hashes)
        found = []
        for number, (start, stop) in enumerate(zip(names.start[sample], names.stop[sample], strict=True)):
            try:
                found.append(self._data[start:stop].decode())
            except UnicodeDecodeError:
                self._reject(names, column == number)
                found.append("")
        return column, found

    def count_values(self, features: _Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The kind of each `tf.train.Feature`, and its number of values as both fewest and most."""
        tag, start, stop = self._field(features.start)
        kind = tag >> 3
        typed = (stop == features.stop) & (tag & 7 == 2) & (kind >= BYTES) & (kind <= INT64)
        self._reject(features, ~typed & (features.start < features.stop))
        kind = kind * typed

        tag, body, body_stop = self._field(start)
        filled = typed & (start < stop)
        one_field = filled & (tag == _FIRST) & (body_stop == stop)
        count = one_field.astype(np.int64)
        size = body_stop - body

        floats = np.flatnonzero(one_field & (kind == FLOAT) & (size != 4))
        count[floats] = size[floats] >> 2
        self.foreign[features.record[floats[size[floats] & 3 != 0]]] = True

        ints = np.flatnonzero(one_field & (kind == INT64))
        if len(ints):
            count[ints] = self._count_varints(body[ints], stop[ints])
            self.foreign[features.record[ints[self._bytes[stop[ints] - 1] > 127]]] = True

        for row in np.flatnonzero(filled & ~one_field).tolist():
            try:
                count[row] = len(_LIST_TYPES[kind[row]].FromString(self._data[start[row] : stop[row]]).value)
            except DecodeError:
                count[row] = 0
            # TensorFlow would read only the first of several packed runs.
            if not count[row] or (kind[row] != BYTES and tag[row] == _FIRST):
                self.foreign[features.record[row]] = True
        return kind, count, count

    def count_steps(self, feature_lists: _Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        steps, _, owner = self.repeated(feature_lists, _FIRST)
        step_kind, count, _ = self.count_values(steps)
        kind, most = np.zeros(len(feature_lists.record), np.uint8), np.zeros(len(feature_lists.record), np.int64)
        np.maximum.at(kind, owner, step_kind)
        np.maximum.at(most, owner, count)
        fewest = most.copy()
        np.minimum.at(fewest, owner, count)
        self._reject(steps, (step_kind != UNSET) & (step_kind != kind[owner]))
        return kind, fewest, most

    def _count_varints(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Each varint ends in one byte below 128; a running count of those serves every range."""
        bits = np.packbits(self._bytes < 128, bitorder="little").view("<u8")
        counts = np.bitwise_count(bits)
        after = np.cumsum(counts, dtype=np.int64)

        def ends_before(position: np.ndarray) -> np.ndarray:
            word = position >> 6
            return after[word] - np.bitwise_count(bits[word] >> (position & 63).view(np.uint64))

        return ends_before(stop) - ends_before(start)
