"""The recipe of a mix."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.catalog.shards import FACTS_OF_RECORDS, digest
from keras_dsops.loader.selectors import Selector
from keras_dsops.loader.sides import fact_of
from keras_dsops.options import parallel_calls
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.mixing import MixPlan, PortionPlan
from keras_dsops.schema.schema import features_of
from keras_dsops.tfdata.chunking import Chunking
from keras_dsops.tfdata.chunks import PassStart
from keras_dsops.tfdata.joining import Portions, mixed_batches
from keras_dsops.tfdata.recipe import Recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture(Recipe):
    """Its parser, roles and transform are the first dataset's, which `export` uses.

    Attributes:
        members: The recipes that it draws from, as they are alone.
    """

    plan: MixPlan
    members: Sequence[Recipe] = dataclasses.field(kw_only=True)

    @property
    def ingredients(self) -> Sequence[Recipe]:
        return self.members

    @property
    def num_records(self) -> int:
        return self.plan.steps * self.plan.batch_spec.batch_size

    @property
    def num_rows(self) -> int:
        return self.num_records

    @property
    def cause_of_unfixed_order(self) -> None:
        """Each source delivers its steps in order, a service too."""

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        sources = [self._portions(number, start) for number in range(len(self.members))]
        rows, row_bytes = len(self.share.rows(self.plan.batch_spec.batch_size)), max(m.row_bytes for m in self.members)
        chunking = Chunking.within_budget(rows, row_bytes, self.tuning, holds_windows=True)
        return mixed_batches(sources, self.plan, self.share, chunking, parallel_calls(self.tuning), start)

    def _portions(self, number: int, start: PassStart) -> Portions:
        member = self.members[number]
        if not isinstance(member.plan, EpochPlan):
            raise TypeError("A mix needs sources that can seek.")
        portion = dataclasses.replace(member, plan=PortionPlan(self.plan, number, member.plan))
        # So that no two sources draw alike.
        own_start = start._replace(epoch_seed=tf.bitwise.bitwise_xor(start.epoch_seed, number << 40))
        dataset = portion.for_share(self.share).one_pass(own_start)
        return Portions(dataset, _paddings(member, dataset.element_spec), member.plan.arranger is not None)

    def facts(self) -> dict[str, Any]:
        each = [member.facts() for member in self.members]
        return {
            **{name: digest([facts[name] for facts in each]) for name in FACTS_OF_RECORDS},
            "sides": fact_of(self.sides),
            "sample": None,
            "records": self.num_records,
            "weights": self.plan.weights.round(12).tolist(),
            "steps": self.plan.steps,
            **{f"{name} of source {n}": value for n, facts in enumerate(each) for name, value in facts.items()},
        }

    def describe(self) -> dict[str, str]:
        lines = {}
        for number, member in enumerate(self.members):
            passes = self.plan.mean_rows[number] * self.plan.steps / (member.num_rows or math.inf)
            details = "".join(f"\n  {name}: {text}" for name, text in member.describe().items())
            lines[f"source {number}"] = (
                f"{self.plan.weights[number]:.4g} of the rows; {passes:,.2f} passes an epoch over its "
                f"{member.num_records:,} records{details}"
            )
        return lines


def _paddings(member: Recipe, element_spec: Any) -> list[Any]:
    by_name = {feature.name: feature.padding for feature in features_of(member.parser.schema)}

    def of_selector(selector: Selector) -> Any:
        if isinstance(selector, Mapping):
            return {key: of_selector(part) for key, part in selector.items()}
        return by_name[selector] if isinstance(selector, str) else None

    selectors, paddings = member.selectors, list[Any]()
    specs = (element_spec,) if selectors.label is None else element_spec
    changes = (member.transform.function, member.transform.label_function, None) if member.transform else [None] * 3
    for spec, selector, change in zip(specs, vars(selectors).values(), changes, strict=False):
        own, count = tf.nest.flatten(of_selector(selector)), len(tf.nest.flatten(spec))
        paddings += own if selector is not None and not change and len(own) == count else [None] * count
    return paddings
