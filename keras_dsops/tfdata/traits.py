"""What other packages may know about a dataset."""

import dataclasses
from typing import Any

from keras_dsops.loader.selectors import names_in
from keras_dsops.plan.bucketing import Bucketing
from keras_dsops.plan.packing import Packing
from keras_dsops.plan.window import BatchSpec
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.feature import Feature
from keras_dsops.tfdata.mixture import Mixture
from keras_dsops.tfdata.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Traits:
    """Nothing here says which source is in use, only what it can do.

    Attributes:
        num_records, num_rows, steps: Of an epoch; `None` if they are unknown.
        is_padded: Whether the short last batch arrives filled up with rows of zero weight.
        has_weights: Whether the user named a `sample_weight`.
        training: Whether it is trained on; `None` if nothing says.
        is_augmented: Whether `augment` is at work, or an image or the `transform` is random.
        has_stateful_transform: Whether the `transform` may depend on the batches before.
        is_sampled, is_mixed: Whether `sample` is at work in it, and whether `mix` made it.
        is_packed: Whether some rows hold several records.
        lists_of_any_width: The lists that are padded to their batch's longest.
        has_few_widths: Whether the width of some lists varies, but only among a few.
        has_planned_widths: Whether a worker's own rows of a batch are as wide as the whole batch.
        class_names: Of the label's `ClassLabel`, or else of the only one.
        is_deterministic: As in `Tuning`.
        can_seek, may_block: As in `Source`.
        ways_to_speed_up: Advice, as phrases that follow "Try".
    """

    batch_spec: BatchSpec
    num_records: int | None
    num_rows: int | None
    steps: int | None
    is_padded: bool
    has_weights: bool
    training: bool | None
    is_augmented: bool
    has_stateful_transform: bool
    is_sampled: bool
    is_mixed: bool
    is_packed: bool
    lists_of_any_width: tuple[str, ...]
    has_few_widths: bool
    has_planned_widths: bool
    class_names: tuple[Any, ...] | None
    is_deterministic: bool
    can_seek: bool
    may_block: bool
    ways_to_speed_up: tuple[str, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> "Traits":
        batching, each = recipe.plan.batch_spec, recipe.ingredients
        transforms = [one.transform for one in each if one.transform]
        augments = [one.augment for one in each if one.augment]
        ways = [way for one in each for way in one.source.ways_to_speed_up(one.parser, one.tuning)]
        if any(transform.function for transform in transforms):
            ways.append("moving `transform` into the model")
        if batching.batch_size < 256 and not any(one.parser.decodes_one_by_one for one in each):
            ways.append("a larger `batch_size`")
        unplanned = [feature for one in each for feature in _of_unplanned_width(one)]
        any_width = [f.name for f in unplanned if f.list_length and not getattr(f.spec, "multiple", None)]
        is_bucketed = any(isinstance(one.plan.arranger, Bucketing) for one in each)
        return cls(
            batch_spec=batching,
            num_records=recipe.num_records,
            num_rows=recipe.num_rows,
            steps=recipe.plan.steps,
            is_padded=batching.remainder == "pad" and not recipe.drops_padding_rows,
            has_weights=any(one.selectors.sample_weight is not None for one in each),
            training=any(one.training for one in each) or recipe.training,
            is_augmented=any(one.parser.augments for one in each)
            or any(one.is_random for one in transforms)
            or bool(augments),
            has_stateful_transform=any(stage.has_state for stage in transforms)
            or any(stage.has_state for stage in augments),
            is_sampled=any(one.sample for one in each),
            is_mixed=isinstance(recipe, Mixture),
            is_packed=any(isinstance(one.plan.arranger, Packing) for one in each),
            lists_of_any_width=tuple(dict.fromkeys(any_width)),
            has_few_widths=not any_width and (is_bucketed or any(feature.list_length for feature in unplanned)),
            has_planned_widths=not (unplanned or transforms or augments),
            class_names=_class_names(recipe),
            is_deterministic=recipe.tuning.deterministic,
            can_seek=recipe.source.can_seek,
            may_block=any(one.source.may_block for one in each),
            ways_to_speed_up=tuple(dict.fromkeys(ways)),
        )

    @property
    def short_rows(self) -> int | None:
        """The rows that are left after the last full batch."""
        return None if self.num_rows is None else self.num_rows % self.batch_spec.batch_size

    @property
    def last_batch_size(self) -> int | None:
        if self.is_padded or self.batch_spec.remainder == "drop":
            return self.batch_spec.batch_size
        return None if self.short_rows is None else self.short_rows or self.batch_spec.batch_size


def _of_unplanned_width(recipe: Recipe) -> list[Feature]:
    """The features whose shape in a batch depends on which records it has."""
    arranged = recipe.plan.arranger.limits if recipe.plan.arranger else ()

    def is_planned(feature: Feature) -> bool:
        return (
            feature.name in arranged and feature.list_length is not None and None not in feature.list_length.step_shape
        )

    delivered = {name for role, selector in vars(recipe.selectors).items() for name in names_in(selector, role)}
    delivered |= {f.spec.source for f in recipe.parser.features if f.is_derived}
    features = (feature for feature in recipe.parser.features if feature.name in delivered)
    return [f for f in features if not (f.is_dense or f.is_derived or is_planned(f))]


def _class_names(recipe: Recipe) -> tuple[Any, ...] | None:
    schema = recipe.parser.schema
    for part in (schema.select(names_in(recipe.selectors.label, "label")), schema):
        if len(labels := [spec for spec in part.values() if isinstance(spec, ClassLabel)]) == 1:
            return labels[0].names
    return None
