"""Everything that was decided about a dataset, from which its graph is built."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from keras_dsops.catalog.faults import Tally
from keras_dsops.catalog.sources import Source, record_bytes
from keras_dsops.options import Tuning, window_bytes
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.roles import Roles
from keras_dsops.pipeline.stream_reader import StreamReader
from keras_dsops.plan.epoch import WHOLE, Plan, Share

_CHUNK_ROWS = 4096
_CHUNK_BYTES = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """`reader` is a `Layout` for indexed files. `share` is the part of each batch that this process reads."""

    sources: Sequence[Source]
    reader: Layout | StreamReader
    skipped: Tally
    parser: Parser
    roles: Roles
    batch_size: int
    remainder: str
    shuffle: bool
    transform: Callable[[Any], Any] | None
    tuning: Tuning
    share: Share = WHOLE

    @functools.cached_property
    def num_records(self) -> int | None:
        if isinstance(self.reader, Layout):
            return self.reader.num_records
        return None

    @property
    def steps(self) -> int | None:
        return None if self.num_records is None else self.steps_for(self.num_records)

    def steps_for(self, records: int) -> int:
        return records // self.batch_size if self.remainder == "drop" else -(-records // self.batch_size)

    @property
    def local_batch_size(self) -> int:
        return len(self.share.rows(self.batch_size))

    @functools.cached_property
    def batches_per_chunk(self) -> int:
        """Parsing costs much per call and per tensor, so small batches are parsed together and then sliced."""
        if not self.parser.is_dense:
            return 1
        room = min(_CHUNK_BYTES, self.tuning.memory_budget // 64)
        rows = min(_CHUNK_ROWS, room // (record_bytes(self.sources) + self.parser.decoded_bytes))
        return max(rows // self.local_batch_size, 1)

    @property
    def chunk_rows(self) -> int:
        return self.batches_per_chunk * self.local_batch_size

    def facts(self) -> dict[str, Any]:
        """All but the seed that decides which values each batch holds. Moving the files changes none of it."""
        split = self.sources[0].split
        contents = [
            (os.path.basename(s.path), int(s.index.marks["crc"][-1]) if s.index else s.size, str(s.rows), s.excluded)
            for s in self.sources
        ]
        return {
            "files": len(self.sources),
            "file_contents": _digest(contents),
            "records": self.num_records,
            "indexed": isinstance(self.reader, Layout),
            "features": _digest([json.loads(self.parser.schema.to_json()), vars(self.roles)]),
            "batch_size": self.batch_size,
            "remainder": self.remainder,
            "shuffle": self.shuffle,
            "validation_split": split and split.fraction,
            "subset": split and split.subset,
            "memory_budget": int(self.tuning.memory_budget),
        }

    def plan(self, layout: Layout) -> Plan:
        return Plan(layout.blocks, self.batch_size, window_bytes(self.tuning), self.remainder == "drop", self.share)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dict).encode()).hexdigest()[:16]
