"""Lists the features of serialized Examples and SequenceExamples, fast enough to check every record."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from keras_dsops.kernels import layouts
from keras_dsops.records.names import Key, NameTable
from keras_dsops.records.survey import Survey, Usage, check_feature_count

KIND_NAMES = ("unset", "bytes", "float32", "int64", "malformed")


class Records(Protocol):
    """Record `i` is `lengths[i]` bytes of `data` from `starts[i]`. A `Run` is one."""

    @property
    def data(self) -> np.ndarray: ...
    @property
    def starts(self) -> np.ndarray: ...
    @property
    def lengths(self) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """One row for each feature of each record.

    Attributes:
        survey: The summary of the rows.
        verdicts: One for each record. A foreign one is neither an Example nor a SequenceExample, and has no rows.
        columns: The number of each name, by it and whether it is a feature list's.
        record, column, kind: Whose feature a row is, which, and of what kind.
        length: Its number of values, or for a feature list, of steps.
        fewest, most: Its number of values, or for a feature list, their range in a step.
        total: The most values that a parser makes of it. If a record has its name twice, that counts both.
    """

    survey: Survey
    verdicts: np.ndarray
    columns: dict[Key, int]
    record: np.ndarray
    column: np.ndarray
    kind: np.ndarray
    fewest: np.ndarray
    most: np.ndarray
    length: np.ndarray
    total: np.ndarray


def tabulate(records: Records) -> Table:
    surveyor = Surveyor()
    verdicts, rows = surveyor.add(records, keeps_rows=True)
    return Table(surveyor.survey(), verdicts, surveyor.columns(), *(rows[field] for field in layouts.ROW.names or ()))


class Surveyor:
    """Adds up a survey in arrays, since one of Python objects would cost more than a run's records do."""

    def __init__(self) -> None:
        self._table, self._columns, self._spelled = NameTable(), 1, 0
        self._usage = _no_usage(len(self._table.names))
        self._rows = np.empty(len(self._table.names), layouts.ROW)
        self._verdict_counts = np.zeros(3, np.int64)
        self._outline = b""

    def add(self, records: Records, keeps_rows: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns their verdicts, and their rows if it keeps those."""
        from keras_dsops.kernels import scanner

        table, verdicts = self._table, np.empty(len(records.starts), np.uint8)
        progress = np.array([0, 0, self._columns, self._spelled])
        while not scanner.survey_records(
            *(records.data, records.starts, records.lengths, verdicts),
            *(table.names, table.spellings, table.slots, self._usage.ravel(), self._rows, keeps_rows, progress),
        ):
            self._make_room(int(records.lengths[progress[0]]), *progress[1:].tolist())
        _, rows, self._columns, self._spelled = progress.tolist()
        self._verdict_counts += np.bincount(verdicts, minlength=3) if verdicts.any() else (len(verdicts), 0, 0)
        return verdicts, self._rows[:rows]

    def _make_room(self, record_bytes: int, rows: int, columns: int, spelled: int) -> None:
        """The record that did not fit has fewer bytes of names than `record_bytes`, and at most a row a column."""
        check_feature_count(columns - 1)
        table = self._table
        room = len(table.names) * (2 if columns == len(table.names) else 1)
        table.make_room(columns, room, max(len(table.spellings), 2 * spelled + record_bytes))
        self._usage = np.concatenate([self._usage, _no_usage(room - len(self._usage))])
        self._rows = np.append(self._rows[:rows], np.empty(rows + room, layouts.ROW))

    def has_news(self) -> bool:
        """Whether the survey has changed, since this was last asked, in more than its counts."""
        usage, (sound, foreign, broken_lists) = self._usage[: self._columns], self._verdict_counts.tolist()
        used_by, filled = usage["records"], usage["filled"]
        facts = (
            used_by > 0,
            filled < used_by,
            filled < sound + broken_lists,
            usage["fewest"],
            usage["most"],
            usage["divisor"],
        )
        outline = b"".join([bytes([foreign > 0, broken_lists > 0]), *(fact.tobytes() for fact in facts)])
        before, self._outline = self._outline, outline
        return outline != before

    def columns(self) -> dict[Key, int]:
        keys = map(self._table.key, range(1, self._columns))
        return {key: column for column, (key, is_text) in enumerate(keys, 1) if is_text}

    def survey(self) -> Survey:
        sound, foreign, broken_lists = self._verdict_counts.tolist()
        survey = Survey(sound + broken_lists, foreign, broken_lists=broken_lists)
        used = np.nonzero(self._usage["records"][: self._columns])
        for column, kind, usage in zip(used[0].tolist(), used[1].tolist(), self._usage[used].tolist(), strict=True):
            key, is_text = self._table.key(column)
            kinds = survey.features.setdefault(key, {})
            kinds[kind if is_text else layouts.UNSET] = Usage(*usage) if is_text else Usage(usage[0])
        return survey


def _no_usage(columns: int) -> np.ndarray:
    return np.full((columns, layouts.KIND_COUNT), np.array(tuple(Usage()), layouts.USAGE))


class SharedSurveyor:
    """For several threads, each of which borrows a `Surveyor` of its own."""

    def __init__(self) -> None:
        self._idle: list[Surveyor] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Surveyor]:
        try:
            surveyor = self._idle.pop()
        except IndexError:
            surveyor = Surveyor()
        yield surveyor
        self._idle.append(surveyor)

    def add(self, records: Records) -> None:
        with self.borrow() as surveyor:
            surveyor.add(records)

    def survey(self) -> Survey:
        """Once all are back."""
        return Survey.total(surveyor.survey() for surveyor in self._idle)
