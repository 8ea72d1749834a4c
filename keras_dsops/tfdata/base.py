"""What every source can do. Nothing outside this package asks which one it has."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf
from rich.filesize import decimal

from keras_dsops import storage
from keras_dsops.catalog.shards import Shard, content_facts, describe_files, record_bytes
from keras_dsops.options import Tuning, parallel_calls
from keras_dsops.plan.window import Arrangement, BatchSpec, Epoch, Plan, Share, windows_for
from keras_dsops.tfdata.arranged import ARRANGEMENT_SPEC
from keras_dsops.tfdata.assembly import Assembly
from keras_dsops.tfdata.chunking import Chunking
from keras_dsops.tfdata.chunks import Chunks, PassStart, Suspects
from keras_dsops.tfdata.decoding.kinds import strings_of
from keras_dsops.tfdata.decoding.parser import Parser

PlanType = TypeVar("PlanType", bound=Plan)


@dataclasses.dataclass(frozen=True, eq=False)
class Reading(Generic[PlanType]):
    """What a source is asked for: `share` of each of the plan's batches, as the parser's columns, in chunks."""

    plan: PlanType
    share: Share
    parser: Parser
    chunking: Chunking
    tuning: Tuning

    def parsed(self, records: tf.data.Dataset) -> Chunks:
        calls, deterministic = parallel_calls(self.tuning), self.tuning.deterministic
        return parsed_chunks(self.parser.parse_dataset(records.prefetch(1), calls, deterministic), self.parser)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """How a dataset's records were picked: the bits that `where` chose in each file, and then a side of a split."""

    chosen: Sequence[np.ndarray | None]
    split: str
    subset: str | None


def parsed_chunks(parsed: tf.data.Dataset, parser: Parser) -> Chunks:
    def strings(chunk: dict[str, Any]) -> list[Any]:
        filled = parser.stored.with_defaults(chunk)
        return [strings_of(feature, filled) for feature in parser.encoded_features]

    return Chunks(parsed, parser.columns, suspects=Suspects(parser.encoded_features, strings))


class Source(abc.ABC, Generic[PlanType]):
    """A way to get the records of some shards.

    Attributes:
        num_records: `None` if that is not known before they are read.
        counted_records: The same, or else what a pass has counted.
        can_seek: Whether it takes any `WindowPlan`, and so can also read one worker's share.
        may_block: Whether a read can wait on other machines, where Ctrl-C would not be heard.
        holds_windows: Whether it keeps records in memory to shuffle them.
    """

    num_records: int | None
    counted_records: int | None
    can_seek = True
    holds_windows = True

    def __init__(self, shards: Sequence[Shard], num_records: int | None) -> None:
        self.shards, self.num_records, self.counted_records = shards, num_records, num_records
        self.record_bytes = record_bytes(shards)
        self.may_block = not all(storage.is_local(shard.path) for shard in shards)

    @abc.abstractmethod
    def plan(self, batching: BatchSpec) -> PlanType:
        """Every record once an epoch."""

    @abc.abstractmethod
    def batches(self, reading: Reading[PlanType], assembly: Assembly, start: PassStart) -> tf.data.Dataset:
        """The graph of one pass."""

    @abc.abstractmethod
    def describe(self) -> dict[str, str]:
        """Lines for `RecordDataset.describe`."""

    @abc.abstractmethod
    def direct(self) -> "RecordSource[Any]":
        """The same records, read from their files by this process. It can give any feature, unlike a cache."""

    def facts(self) -> dict[str, Any]:
        """All about it that decides the order of records, for positions."""
        return content_facts(self.shards) | {"records": self.num_records, "indexed": self.can_seek, "service": False}

    def follow(self, streamed: "Source[Any] | None") -> bool:
        """Takes on the order of a source that streams the same files, or with `None`, its own. False if it cannot."""
        return streamed is None

    def cause_of_unfixed_order(self, batching: BatchSpec) -> str | None:
        return None

    def ways_to_speed_up(self, parser: Parser, tuning: Tuning) -> list[str]:
        return []


class LocalSource(Source[PlanType]):
    """One whose columns are made in this process."""

    @abc.abstractmethod
    def chunks(self, reading: Reading[PlanType], start: PassStart) -> Chunks:
        """Each is a whole number of batches."""

    def batches(self, reading: Reading[PlanType], assembly: Assembly, start: PassStart) -> tf.data.Dataset:
        chunks = self.chunks(reading, start).naming_records_of(self.shards)
        batches = assembly.augmented(
            assembly.batches(chunks, start, _arrangements(reading, start)), start, reading.share
        )
        return assembly.finished(assembly.transformed(batches)).prefetch(reading.chunking.elements_ahead)


def _arrangements(reading: Reading[Any], start: PassStart) -> tf.data.Dataset | None:
    """A plan gives the same windows each time, so a source need not pass these on with its chunks."""

    def of_windows(epoch: Epoch, first_step: int) -> Iterator[Arrangement]:
        return (window.arrangement for window in windows_for(reading.plan, epoch, first_step, reading.share))

    return start.from_python(of_windows, ARRANGEMENT_SPEC).prefetch(1) if reading.plan.arranger else None


class RecordSource(LocalSource[PlanType]):
    """One that reads and parses the files."""

    @abc.abstractmethod
    def records(self, reading: Reading[PlanType], start: PassStart) -> tf.data.Dataset:
        """Chunks of serialized records."""

    def chunks(self, reading: Reading[PlanType], start: PassStart) -> Chunks:
        return reading.parsed(self.records(reading, start))

    def direct(self) -> "RecordSource[PlanType]":
        return self

    def ways_to_speed_up(self, parser: Parser, tuning: Tuning) -> list[str]:
        on_a_service = ["`service=`, to decode on other machines"] if parser.decodes_one_by_one else []
        return ["`cache=True` or a cache directory", *on_a_service]

    def _describe_files(self) -> str:
        return f"{describe_files(self.shards)} ({decimal(sum(shard.size for shard in self.shards))})"
