"""Everything that was decided about a dataset, from which its graph is built."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from keras_dsops.catalog.faults import Tally
from keras_dsops.catalog.sources import Source, record_bytes
from keras_dsops.options import Service, Tuning, parallel_calls, window_bytes
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.roles import Roles
from keras_dsops.pipeline.stream_reader import StreamReader
from keras_dsops.pipeline.transform import Transform
from keras_dsops.plan.blocks import OPEN_FILES
from keras_dsops.plan.epoch import WHOLE, Plan, Share
from keras_dsops.schema.schema import canonical

if TYPE_CHECKING:
    from keras_dsops.pipeline.caching import ColumnCache

_Key = TypeVar("_Key")
_MIN_UNITS = 16
_CHUNK_ROWS = 16384
_CHUNK_BYTES = 2**23


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """`reader` is a `Layout` for indexed files. `share` is the part of each batch that this process reads.

    With `drops_fillers`, the rows that `remainder="pad"` adds are taken out again at the end.
    """

    sources: Sequence[Source]
    reader: Layout | StreamReader
    skipped: Tally
    parser: Parser
    roles: Roles
    batch_size: int
    remainder: str
    shuffle: bool
    training: bool | None
    transform: Transform | None
    tuning: Tuning
    service: Service | None
    cache: "ColumnCache | None" = None
    share: Share = WHOLE
    feeds_model: bool = True
    drops_fillers: bool = False

    @functools.cached_property
    def num_records(self) -> int | None:
        if isinstance(self.reader, Layout):
            return self.reader.num_records
        promised = [source.kept_of(source.promised) for source in self.sources if source.promised is not None]
        return sum(promised) if promised and not self.skipped.is_allowed else None

    @property
    def steps(self) -> int | None:
        return None if self.num_records is None else self.steps_for(self.num_records)

    @property
    def known_steps(self) -> int | None:
        """Also known for streamed files, once a pass has reached their end."""
        if isinstance(self.reader, StreamReader) and self.reader.records_per_epoch is not None:
            return self.steps_for(self.reader.records_per_epoch)
        return self.steps

    def steps_for(self, records: int) -> int:
        return records // self.batch_size if self.remainder == "drop" else -(-records // self.batch_size)

    @property
    def transform_is_random(self) -> bool:
        return self.transform is not None and self.transform.is_random

    @property
    def is_augmented(self) -> bool:
        return self.transform_is_random or bool(self.parser.augments)

    @property
    def local_batch_size(self) -> int:
        return len(self.share.rows(self.batch_size))

    @functools.cached_property
    def batches_per_chunk(self) -> int:
        """Parsing costs much per call and per tensor, so small batches are parsed together and then sliced."""
        if not self.parser.is_dense:
            return 1
        in_flight = 2 * (parallel_calls(self.tuning) + 2)
        # A quarter of the budget is for chunks, or half of it with a cache, which holds no windows.
        room = min(_CHUNK_BYTES, self.tuning.memory_budget // 4 // in_flight) * (2 if self.cache else 1)
        return max(min(_CHUNK_ROWS // self.local_batch_size, room // self.batch_bytes), 1)

    @functools.cached_property
    def batch_bytes(self) -> int:
        """A rough size of a batch in memory."""
        return self.local_batch_size * (record_bytes(self.sources) + self.parser.decoded_bytes)

    @property
    def bulk_rows(self) -> int:
        """A batch size for passes whose batches no model sees."""
        return min(max(_CHUNK_BYTES * self.local_batch_size // self.batch_bytes, 1), _CHUNK_ROWS)

    @property
    def chunk_rows(self) -> int:
        return self.batches_per_chunk * self.local_batch_size

    def order_key(self, key: _Key) -> _Key | None:
        """`None` stands for file order."""
        return key if self.shuffle else None

    def in_order(self) -> "Recipe":
        """For when batches are matched to their step numbers by position."""
        return dataclasses.replace(self, tuning=dataclasses.replace(self.tuning, deterministic=True))

    def facts(self) -> dict[str, Any]:
        """All but the seed that decides which values each batch holds. Moving the files changes none of it."""
        split = self.sources[0].split
        contents = [
            (os.path.basename(s.path), int(s.index.marks["crc"][-1]) if s.index else s.size, str(s.rows), s.excluded)
            for s in self.sources
        ]
        # Where records were lost decides which of the others a split or a slice takes.
        lost = [[(fault.record, fault.lost) for fault in s.damage] for s in self.sources if s.is_renumbered]
        return {
            **({"lost_records": digest(lost)} if lost else {}),
            "files": len(self.sources),
            "file_contents": digest(contents),
            "records": self.num_records,
            "indexed": isinstance(self.reader, Layout),
            "features": digest([canonical(self.parser.schema), vars(self.roles)]),
            "batch_size": self.batch_size,
            "remainder": self.remainder,
            "shuffle": self.shuffle,
            "validation_split": split and split.fraction,
            "subset": split and split.subset,
            "service": self.service is not None,
            "memory_budget": int(self.tuning.memory_budget),
        }

    def plan(self, layout: Layout) -> Plan:
        size, open_files = window_size(self.sources, self.tuning, self.service), OPEN_FILES
        if self.service:
            # A worker unpacks a compressed file from its start for every window, so a window takes few of them.
            largest = max(source.surveyed_bytes for source in self.sources)
            open_files = min(max(2 * size // largest, 2), OPEN_FILES)
        return Plan(layout.blocks, self.batch_size, size, self.remainder == "drop", self.share, open_files)


def window_size(sources: Sequence[Source], tuning: Tuning, service: Service | None) -> int:
    """On a service, windows are also the units of work, so even small data needs several."""
    if service is None:
        return window_bytes(tuning)
    return min(window_bytes(tuning), sum(source.surveyed_bytes for source in sources) // _MIN_UNITS + 1)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dict).encode()).hexdigest()[:16]
