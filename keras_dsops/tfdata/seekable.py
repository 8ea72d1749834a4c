"""What the two readers of indexed files have in common."""

import collections
from collections.abc import Sequence

from keras_dsops.catalog.blocks import Layout
from keras_dsops.catalog.shards import Shard
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import BatchSpec, WindowPlan
from keras_dsops.tfdata.base import RecordSource


class SeekableSource(RecordSource[WindowPlan]):
    def __init__(self, shards: Sequence[Shard], window_bytes: int) -> None:
        self.layout, self.window_bytes = Layout.of(shards, window_bytes), window_bytes
        super().__init__(shards, int(self.layout.blocks.records.sum()))

    def plan(self, batching: BatchSpec) -> WindowPlan:
        return EpochPlan(self.layout.blocks, batching, self.window_bytes)

    def describe(self) -> dict[str, str]:
        kinds = collections.Counter(index.compression or "plain" for index in self.layout.indexes)
        return {"files": f"{self._describe_files()}; indexed; " + ", ".join(f"{n} {kind}" for kind, n in kinds.items())}
