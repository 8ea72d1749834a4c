"""Reads records once, and sums up each feature."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_dsops import storage
from keras_dsops.catalog.evidence import stored_schema
from keras_dsops.catalog.indexing import MAX_FAULTS_PER_FILE
from keras_dsops.decode.written import as_written
from keras_dsops.kernels.layouts import MALFORMED, SOUND, UNSET
from keras_dsops.messages import DataError, progress
from keras_dsops.records import framing, wire
from keras_dsops.records.columns import ColumnReader, Lists, Wanted
from keras_dsops.records.extraction import ColumnKey, extract
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.oversized import refuse_oversized
from keras_dsops.records.survey import Survey, list_title
from keras_dsops.schema.schema import Schema
from keras_dsops.stats.summary import Summary

_FEATURES_AT_A_TIME = 64
_Column = tuple[ColumnKey, np.ndarray, np.ndarray | list[bytes]]


@dataclasses.dataclass
class Stats:
    """`survey` counts the records, and `damage` has the faults."""

    stored: Schema
    survey: Survey = dataclasses.field(default_factory=Survey)
    damage: list[Damage] = dataclasses.field(default_factory=list)
    _summaries: dict[tuple[str, bool], dict[str, Summary]] = dataclasses.field(default_factory=dict)

    def add(self, path: str, run: Run) -> None:
        table = wire.tabulate(run)
        refuse_oversized(path, run, table)
        self.survey.add(table.survey)
        for key, counts, values in _columns(run, table):
            dtype = "string" if isinstance(values, list) else values.dtype.name
            if written := as_written(self.stored.get(key.name), dtype, counts, values):
                dtype, counts, values = written
            own = self._summaries.setdefault((key.name, key.is_list), {})
            (own.get(dtype) or own.setdefault(dtype, Summary(dtype))).add(counts, values)

    def tell_apart(self) -> None:
        """Once all is added, each feature list that shares its name with a context feature gets a name of its own."""
        for name in self.survey.clashes:
            self.survey.features[list_title(name), True] = self.survey.features.pop((name, True))
            self._summaries[list_title(name), True] = self._summaries.pop((name, True), {})

    def summaries_of(self, name: str) -> list[Summary]:
        """One for each type that it has, the commonest first."""
        return sorted(self._summaries.get((name, self.survey.is_list(name)), {}).values(), key=lambda one: -one.records)

    @property
    def features(self) -> dict[str, Summary]:
        """Those that have a value somewhere, each in its commonest type."""
        return {name: found[0] for name in self.survey.names if (found := self.summaries_of(name))}

    def report(self) -> dict[str, Any]:
        features = {}
        for name in self.survey.names:
            main, *others = self.summaries_of(name) or [Summary("string")]
            features[name] = {
                "missing": self.survey.missing(name),
                **main.report(),
                **({} if main.records else {"dtype": None}),
                "other_dtypes": {other.dtype: other.records for other in others},
            }
        damage = [vars(fault) for fault in self.damage]
        return {
            "records": self.survey.records,
            "other_records": self.survey.foreign,
            "features": features,
            "damage": damage,
        }


def gather_stats(files: Sequence[str], sample_bytes: int | None = None) -> Stats:
    """Of all records, or of about `sample_bytes` from the start of each file."""
    stats = Stats(stored_schema(files))
    with progress("Reading", len(files)) as advance:
        for path in files:
            size, read, shown = max(storage.stamp(path).size, 1), 0, 0.0
            with contextlib.closing(framing.scan(path, min(sample_bytes or 2**62, framing.RUN_BYTES))) as items:
                for item in items:
                    if isinstance(item, Damage):
                        stats.damage.append(item)
                        if len(stats.damage) > MAX_FAULTS_PER_FILE:
                            raise DataError(f"There are over {MAX_FAULTS_PER_FILE:,} faults, such as {item}")
                        continue
                    if sample_bytes and 4 * read > 3 * sample_bytes:  # A run ends a little short of its size.
                        break
                    stats.add(path, item)
                    read += len(item.data)
                    advance(min(read / size, 1) - shown)  # A compressed file's bar is full early.
                    shown = min(read / size, 1)
            advance(1 - shown)
    stats.tell_apart()
    return stats


def _columns(run: Run, table: wire.Table) -> Iterator[_Column]:
    """Features of one type in sound records are read together, and any other takes a reading of its own."""
    frames, together = run.data.tobytes(), []
    are_sound = bool(np.all(table.verdicts == SOUND))
    for (name, is_list), usages in table.survey.features.items():
        for kind in (kind for kind, usage in usages.items() if kind not in (UNSET, MALFORMED) and usage.filled):
            key = ColumnKey(name, is_list, kind)
            if are_sound and not is_list and usages.keys() <= {kind, UNSET}:
                together.append((key, Wanted([name], kind)))
                continue
            found = extract(key, frames, run.lengths, table.survey)
            yield key, found.counts.astype(np.int64), found.as_bytes().tolist() if found.strings else found.items
    for first in range(0, len(together), _FEATURES_AT_A_TIME):
        keys, wanted = zip(*together[first : first + _FEATURES_AT_A_TIME], strict=True)
        for key, lists in zip(keys, ColumnReader(wanted).read(run), strict=True):
            values, splits = Lists(*lists)
            yield key, np.diff(splits), [frames[a:b] for a, b in values.tolist()] if values.ndim == 2 else values
