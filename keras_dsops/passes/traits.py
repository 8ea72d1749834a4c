"""What other packages may know about a dataset."""

import dataclasses

from keras_dsops.passes.recipe import Recipe
from keras_dsops.plan.window import Batching


@dataclasses.dataclass(frozen=True)
class Traits:
    """Nothing here says which source is in use, only what it can do.

    Attributes:
        num_records, steps: Of an epoch; `None` if they are unknown.
        is_padded: Whether the short last batch arrives filled up with rows of zero weight.
        has_weights: Whether the user named a `sample_weight`.
        training: Whether it is trained on; `None` if nothing says.
        is_augmented: Whether an image or the `transform` is random.
        has_stateful_transform: Whether the `transform` may depend on the batches before.
        is_deterministic: As in `Tuning`.
        can_seek, may_block: As in `Source`.
        ways_to_speed_up: Advice, as phrases that follow "Try".
    """

    batching: Batching
    num_records: int | None
    steps: int | None
    is_padded: bool
    has_weights: bool
    training: bool | None
    is_augmented: bool
    has_stateful_transform: bool
    is_deterministic: bool
    can_seek: bool
    may_block: bool
    ways_to_speed_up: tuple[str, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> "Traits":
        source, batching, transform = recipe.source, recipe.plan.batching, recipe.transform
        ways = source.ways_to_speed_up(recipe.parser, recipe.tuning)
        if transform:
            ways.append("moving `transform` into the model")
        if batching.batch_size < 256 and not recipe.parser.decodes_one_by_one:
            ways.append("a larger `batch_size`")
        return cls(
            batching=batching,
            num_records=source.num_records,
            steps=recipe.plan.steps,
            is_padded=batching.remainder == "pad" and not recipe.drops_fillers,
            has_weights=recipe.roles.sample_weight is not None,
            training=recipe.training,
            is_augmented=bool(recipe.parser.augments or (transform and transform.is_random)),
            has_stateful_transform=bool(transform and transform.has_state),
            is_deterministic=recipe.tuning.deterministic,
            can_seek=source.can_seek,
            may_block=source.may_block,
            ways_to_speed_up=tuple(ways),
        )

    @property
    def short_rows(self) -> int | None:
        """The records that are left after the last full batch."""
        return None if self.num_records is None else self.num_records % self.batching.batch_size

    @property
    def last_batch_size(self) -> int | None:
        if self.is_padded or self.batching.remainder == "drop":
            return self.batching.batch_size
        return None if self.short_rows is None else self.short_rows or self.batching.batch_size
