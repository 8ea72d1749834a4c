"""Everything that was decided about a dataset, from which the graph of a pass is built."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.batches.assembly import Assembly, PassStart
from keras_dsops.batches.chunking import Chunking
from keras_dsops.batches.roles import Roles
from keras_dsops.batches.transform import Transform
from keras_dsops.decode.parser import Parser
from keras_dsops.options import Tuning
from keras_dsops.plan.window import WHOLE, Plan, Share
from keras_dsops.records.framing import Damage
from keras_dsops.sources.base import Reading, Source


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """Only this package and `dataset/` see it. Others get `Traits` or `Positions`.

    Attributes:
        source: Where records come from.
        plan: Which of them make each batch.
        skipped: The faults that `Skip` allowed.
        training: Whether the data is trained on; `None` if nothing says.
        streamed_twin: Makes the recipe that the same call gives when the files have no index.
        share: The rows of each batch that this process reads.
        feeds_model, drops_fillers: As in `Assembly`.
    """

    source: Source[Any]
    plan: Plan
    skipped: Sequence[Damage]
    parser: Parser
    roles: Roles
    training: bool | None
    transform: Transform | None
    tuning: Tuning
    streamed_twin: Callable[[], "Recipe"] | None = None
    share: Share = WHOLE
    feeds_model: bool = True
    drops_fillers: bool = False

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        return self.source.batches(self.reading, self.assembly, start)

    @property
    def reading(self) -> Reading[Any]:
        return Reading(self.plan, self.share, self.parser, self.chunking, self.tuning)

    @property
    def assembly(self) -> Assembly:
        return Assembly(
            self.parser,
            self.roles,
            self.transform,
            self.plan.batching.remainder,
            self.chunking,
            self.tuning,
            self.feeds_model,
            self.drops_fillers,
        )

    @property
    def row_bytes(self) -> int:
        return self.source.record_bytes + self.parser.decoded_bytes

    @property
    def chunking(self) -> Chunking:
        rows = len(self.share.rows(self.plan.batching.batch_size))
        # Batches can be cut from a chunk only if they are equal, and no row is padded to fit the others.
        if not (self.plan.has_full_batches and self.parser.is_dense):
            return Chunking(rows, self.row_bytes)
        return Chunking.within_budget(rows, self.row_bytes, self.tuning, self.source.holds_windows)

    def rebatched(self, **changes: Any) -> "Recipe":
        """With other fields of `Batching`."""
        return dataclasses.replace(self, plan=self.source.plan(dataclasses.replace(self.plan.batching, **changes)))

    def for_share(self, share: Share) -> "Recipe":
        """All workers must be at the same step, so no batch may overtake."""
        return dataclasses.replace(self, share=share, tuning=dataclasses.replace(self.tuning, deterministic=True))
