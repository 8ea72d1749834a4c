"""Finds the records that are damaged or do not fit the schema, and applies `on_error` to them."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence

from keras_dsops.catalog.sources import Source
from keras_dsops.messages import DataError, warn
from keras_dsops.options import Skip
from keras_dsops.records import framing
from keras_dsops.records.checksums import HEADER_BYTES
from keras_dsops.records.framing import Damage, Run
from keras_dsops.schema import wire
from keras_dsops.schema.needs import Need, all_met, misfits

_FAULTS_SHOWN = 5


class Tally:
    """The faults of one epoch. Raises as soon as there is one too many."""

    def __init__(self, skip: Skip | None) -> None:
        self._skip = skip
        self._lock = threading.Lock()
        self.faults: list[Damage] = []
        self.lost = 0
        self.is_allowed = skip is not None

    def add(self, fault: Damage) -> None:
        if self._skip is None or fault.lost is None:
            raise fault.error()
        with self._lock:
            self.faults.append(fault)
            self.lost += fault.lost
        if self.lost > self._skip.max_records:
            raise DataError(f"More bad records than `{self._skip}` allows: at least {self.lost:,}.\n{self._listed()}")

    def report(self) -> None:
        if self.faults:
            warn(f"Skipped {self.lost:,} bad record{'s' * (self.lost != 1)}:\n{self._listed()}")

    def _listed(self) -> str:
        lines = [f"  {fault}" for fault in self.faults[:_FAULTS_SHOWN]]
        if len(self.faults) > _FAULTS_SHOWN:
            lines.append(f"  and {len(self.faults) - _FAULTS_SHOWN:,} more; `keras-dsops verify` lists damage.")
        return "\n".join(lines)


def misfits_in_run(path: str, run: Run, needs: Sequence[Need], table: wire.Table) -> Iterator[tuple[int, Damage]]:
    """Each misfit's position in the run, and its description."""
    starts = run.starts
    for row, cause in misfits(needs, table):
        yield (row, Damage(path, run.first + run.lost + row, run.offset + int(starts[row]) - HEADER_BYTES, cause))


def misfits_in_file(source: Source, needs: Sequence[Need]) -> Iterator[tuple[int, Damage]]:
    """Reads the surveyed part again, but only if the survey says that there is something to find."""
    if all_met(needs, source.survey):
        return
    for run in framing.scan(source.path):
        if isinstance(run, Run):
            if not source.is_surveyed and run.offset >= source.surveyed_bytes:
                return
            table = wire.tabulate(run.data, run.starts, run.lengths)
            yield from ((run.first + row, fault) for row, fault in misfits_in_run(source.path, run, needs, table))


def foreign_file(source: Source) -> Damage | None:
    """A file is refused as a whole when most of its records are of another type."""
    survey = source.survey
    if survey.foreign <= max(survey.records, 1):
        return None
    _, first = next(misfits_in_file(source, []))
    cause = (
        f"the file holds another proto or plain text: {survey.foreign:,} of {survey.foreign + survey.records:,} "
        "records are not a tf.train.Example or SequenceExample; leave it out of `files`"
    )
    return dataclasses.replace(first, cause=cause, lost=None)


def refuse_unreadable(sources: Sequence[Source], skip: Skip | None) -> None:
    """Comes before inference, which would otherwise blame the features for what is wrong with the files."""
    tally = Tally(skip)
    for source in sources:
        if foreign := foreign_file(source):
            tally.add(foreign)
        for fault in source.damage:
            tally.add(fault)
        for _, fault in misfits_in_file(source, []) if skip is None else ():
            tally.add(fault)


def exclude_misfits(sources: Sequence[Source], needs: Sequence[Need], skip: Skip | None) -> tuple[list[Source], Tally]:
    tally, checked = Tally(skip), []
    for source in sources:
        excluded = []
        for fault in source.damage:
            tally.add(fault)
        for row, fault in misfits_in_file(source, needs):
            tally.add(fault)
            excluded.append(row)
        checked.append(dataclasses.replace(source, excluded=tuple(excluded)))
    return checked, tally
