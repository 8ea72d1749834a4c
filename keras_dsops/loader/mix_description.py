"""The description of a mix, which is made of those of its datasets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

from keras_dsops.catalog.shards import FACTS_OF_RECORDS, digest
from keras_dsops.loader.description import Description, FilesDescription
from keras_dsops.loader.rules import SIDES, Rule
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.mixing import MixPlan, PortionPlan


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MixDescription(Description):
    """What `mix` reads. `sources` are the datasets that it draws from, as they are alone.

    `parts`, `weights` and `steps` are those of the call.
    """

    plan: MixPlan
    sources: Sequence[FilesDescription]
    parts: Sequence[Description]
    weights: Sequence[float]
    steps: int | None

    @classmethod
    def of(cls, parts: Sequence[Description], weights: Sequence[float], steps: int | None) -> Self:
        """A mix in a mix counts as its own datasets. One with no weight is left out."""
        sources, shares = list[FilesDescription](), list[float]()
        for part, weight in zip(parts, weights, strict=True):
            if weight:
                sources += part.members
                shares += (part.plan.weights * weight).tolist() if isinstance(part, MixDescription) else [weight]
        batch_spec = dataclasses.replace(parts[0].batch_spec, shuffle=any(each.batch_spec.shuffle for each in sources))
        rules = list(dict.fromkeys(rule for source in sources for rule in source.rules))
        plan = MixPlan(shares, batch_spec, steps or sum(part.plan.steps or 0 for part in parts))
        return cls(plan=plan, rules=rules, sources=sources, parts=parts, weights=weights, steps=steps)

    def for_purpose(self, purpose: str | None) -> Self:
        return self.of([part.for_purpose(purpose) for part in self.parts], self.weights, self.steps)

    @property
    def members(self) -> Sequence[FilesDescription]:
        return self.sources

    @property
    def first(self) -> FilesDescription:
        return self.parts[0].first

    @property
    def num_records(self) -> int:
        return self.plan.steps * self.batch_spec.batch_size

    @property
    def cause_of_unfixed_order(self) -> None:
        """Each source delivers its steps in order, a service too."""

    def facts(self) -> dict[str, Any]:
        each = [source.facts() for source in self.sources]
        return {
            **{name: digest([facts[name] for facts in each]) for name in FACTS_OF_RECORDS},
            SIDES: self._sides_fact,
            "sample": None,
            "records": self.num_records,
            "weights": self.plan.weights.round(12).tolist(),
            "steps": self.plan.steps,
            **{f"{name} of source {n}": value for n, facts in enumerate(each) for name, value in facts.items()},
        }

    def rules_under(self, facts: Mapping[str, Any]) -> dict[Rule, bool]:
        each = enumerate(self.sources)
        return {rule: bool(facts.get(f"{rule.fact} of source {n}")) for n, source in each for rule in source.rules}

    def portions_of(self, number: int) -> FilesDescription:
        """A source, with the plan that gives its rows of each batch of the mix."""
        source = self.sources[number]
        plan = PortionPlan(self.plan, number, cast(EpochPlan, source.plan))
        return dataclasses.replace(source, plan=plan, checks_labels=self.checks_labels).for_share(self.share)
