"""Everything that was decided about a dataset, from which the graph of a pass is built."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.catalog.columns import Catalog
from keras_dsops.catalog.shards import digest
from keras_dsops.loader.selectors import Selector, Selectors
from keras_dsops.loader.sides import Sides, fact_of
from keras_dsops.messages import listing, printable
from keras_dsops.options import Tuning
from keras_dsops.plan.mixing import PortionPlan
from keras_dsops.plan.packing import Packing
from keras_dsops.plan.sampling import Sample
from keras_dsops.plan.window import WHOLE, BatchSpec, Plan, Share
from keras_dsops.records.framing import Damage
from keras_dsops.schema.pictures import describe_draws
from keras_dsops.schema.schema import canonical
from keras_dsops.tfdata.assembly import Assembly
from keras_dsops.tfdata.augment import Augment
from keras_dsops.tfdata.base import Reading, Source
from keras_dsops.tfdata.chunking import Chunking
from keras_dsops.tfdata.chunks import PassStart
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.transform import Transform

_GROWTH_OF_LISTS = 4  # A token takes about two bytes in a record, and eight once it is parsed.
_SMALL_BATCH_BYTES = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """Only this package and `dataset/` see it. Others get `Traits` or `Positions`.

    Attributes:
        source: Where records come from.
        plan: Which of them make each batch.
        sample: How often each comes, if not once.
        catalog: Their columns.
        skipped: The faults that `Skip` allowed.
        training: Whether the data is trained on; `None` if nothing says.
        twin: Makes the recipe of the same call with the files streamed if they are indexed, and indexed if they are
            streamed. `None` if the call allows only one of the two.
        sides: Those of its validation splits that a position can switch.
        share: The rows of each batch that this process reads.
        feeds_model, drops_fillers: As in `Assembly`.
    """

    source: Source[Any]
    plan: Plan
    sample: Sample | None
    catalog: Catalog
    skipped: Sequence[Damage]
    parser: Parser
    selectors: Selectors
    training: bool | None
    augment: Augment | None
    transform: Transform | None
    tuning: Tuning
    twin: Callable[[], "Recipe"] | None = None
    sides: Sequence[Sides] = ()
    share: Share = WHOLE
    feeds_model: bool = True
    drops_padding_rows: bool = False

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        return self.source.batches(self.reading, self.assembly, start)

    @property
    def ingredients(self) -> Sequence["Recipe"]:
        """The recipes that read files for it."""
        return [self]

    @property
    def num_records(self) -> int | None:
        return self.sample.rows if self.sample else self.source.num_records

    @property
    def num_rows(self) -> int | None:
        return self._packing.rows if self._packing else self.num_records

    @property
    def _packing(self) -> Packing | None:
        return self.plan.arranger if isinstance(self.plan.arranger, Packing) else None

    @property
    def cause_of_unfixed_order(self) -> str | None:
        if not self.tuning.deterministic:
            return "`Tuning(deterministic=False)`"
        return self.source.cause_of_unfixed_order(self.plan.batch_spec)

    def facts(self) -> dict[str, Any]:
        """All but the seed that decides which values each batch holds."""
        return {
            **self.source.facts(),
            "sides": fact_of(self.sides),
            "sample": self.sample and digest([self.sample.strata, self.sample.means.round(6)]),
            "batching": self.plan.arranger and self.plan.arranger.facts(),
            "features": digest([canonical(self.parser.schema), vars(self.selectors)]),
            **dataclasses.asdict(self.plan.batch_spec),
            "memory_budget": int(self.tuning.memory_budget),
        }

    def describe(self) -> dict[str, str]:
        lines, shards = self.source.describe(), self.source.shards
        if shards[0].chosen is not None:
            lines["chosen"] = (
                f"{self.source.num_records:,} of {sum(shard.feature_counts.records for shard in shards):,} records"
            )
        if self.sample:
            lines["sample"] = f"{self.sample.rows:,} rows an epoch from {self.source.num_records:,} records"
        if self.plan.arranger:
            lines["batching"] = self.plan.arranger.describe()
        lines |= {role: _brief(selector) for role, selector in vars(self.selectors).items() if selector is not None}
        return lines | self._describe_changes()

    def _describe_changes(self) -> dict[str, str]:
        """In the order that they are made."""
        draws = describe_draws(self.parser.features) if self.parser.augments else []
        first, transform = self.augment and self.augment.first, self.transform
        steps = [
            ("label_transform", first and first.label_function),
            ("augment", self.augment and self.augment.given),
            ("transform", transform and transform.function),
            ("label_transform", transform and transform.label_function),
        ]
        changes = {"at random": "; ".join(filter(None, draws))} if any(draws) else {}
        return changes | {name: _name_of(step) for name, step in steps if step is not None}

    @property
    def reading(self) -> Reading[Any]:
        return Reading(self.plan, self.share, self.parser, self.chunking, self._tuning_in_use)

    @property
    def assembly(self) -> Assembly:
        return Assembly(
            self.parser,
            self.selectors,
            self.augment,
            self.transform,
            self.plan.batch_spec.remainder,
            self.chunking,
            self._tuning_in_use,
            self.feeds_model,
            self.drops_padding_rows,
            self._draws_by_step,
            self.plan.arranger,
        )

    @property
    def _tuning_in_use(self) -> Tuning:
        """Chunks meet their arrangements by position, and there is room for few that are whole windows."""
        if self.plan.arranger is None:
            return self.tuning
        calls = 1 if self._packing and self._packing.has_long_records else self.tuning.num_parallel_calls
        return dataclasses.replace(self.tuning, deterministic=True, num_parallel_calls=calls)

    @property
    def _draws_by_step(self) -> bool:
        repeats_records = self.sample or isinstance(self.plan, PortionPlan)
        return bool(self.parser.augments and repeats_records and not self._packing)

    @property
    def row_bytes(self) -> int:
        return self.source.record_bytes + self.parser.decoded_bytes

    @property
    def chunking(self) -> Chunking:
        plan, parser, rows = self.plan, self.parser, len(self.share.rows(self.plan.batch_spec.batch_size))
        # A chunk has several batches only if it is known where they start.
        has_several = plan.has_full_batches
        if isinstance(plan, PortionPlan):  # The mix cuts its chunks anew, but a transform must get one step's rows.
            rows = math.ceil(rows * plan.mean_rows / plan.batch_spec.batch_size)
            has_several = plan.arranger is not None or (parser.is_dense and not (self.transform or self.augment))
        is_dense = parser.is_dense and not plan.arranger
        row_bytes = self.row_bytes if is_dense else self._bytes_of_a_row_with_lists
        chunking = Chunking(rows, row_bytes)
        if self._packing and self._packing.has_long_records:
            chunking = Chunking(rows, row_bytes, plan.steps or 1)
        elif has_several and not self._draws_by_step and (is_dense or self._are_small_with_lists(chunking)):
            chunking = Chunking.within_budget(rows, row_bytes, self.tuning, self.source.holds_windows)
        is_whole = is_dense or (chunking.batches == 1 and not plan.arranger)
        return dataclasses.replace(chunking, is_cut=not isinstance(plan, PortionPlan), is_finished_whole=is_whole)

    @property
    def _bytes_of_a_row_with_lists(self) -> int:
        return self._packing.row_bytes if self._packing else self.row_bytes * _GROWTH_OF_LISTS

    def _are_small_with_lists(self, batches: Chunking) -> bool:
        """One thread pads all batches that share a chunk, and nothing says how large decoded frames will be."""
        return batches.batch_bytes <= _SMALL_BATCH_BYTES and not self.parser.decodes_one_by_one

    def rebatched(self, **changes: Any) -> "Recipe":
        """With other fields of `BatchSpec`, and a row for each record."""
        batching = dataclasses.replace(self.plan.batch_spec, **changes)
        return dataclasses.replace(self, plan=plan_for(self.source, batching, self.sample))

    def for_share(self, share: Share) -> "Recipe":
        """All workers must be at the same step, so no batch may overtake."""
        return dataclasses.replace(self, share=share, tuning=dataclasses.replace(self.tuning, deterministic=True))


def plan_for(source: Source[Any], batching: BatchSpec, sample: Sample | None) -> Plan:
    plan = source.plan(batching)
    return dataclasses.replace(plan, sample=sample) if sample else plan


def _brief(selector: Selector) -> str:
    is_plain_dict = isinstance(selector, dict) and all(key == name for key, name in selector.items())
    return f"a dict of {listing(selector)}" if is_plain_dict else repr(selector)


def _name_of(step: Any) -> str:
    if isinstance(inner := getattr(step, "layers", step), list | tuple):
        return ", then ".join(map(_name_of, inner))
    step = getattr(step, "func", step)
    return printable(getattr(step, "__name__", type(step).__name__)).replace("<lambda>", "a lambda")
