"""What the pipelines of a mix share."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from keras_dsops.loader.arguments import Selector
from keras_dsops.loader.chunks import Chunking
from keras_dsops.loader.description import FilesDescription, MixDescription
from keras_dsops.plan.sampling import PERIOD
from keras_dsops.structures import flatten


class Mixer:
    """Each of `members` gives its rows of each batch. `alone` are their pipelines outside the mix.

    Attributes:
        planned: The members whose width a worker knows even if it has only a padding row of theirs.
    """

    def __init__(self, description: MixDescription, alone: Sequence[Any]) -> None:
        self.description = description
        self.members = [pipeline.like(description.portions_of(number)) for number, pipeline in enumerate(alone)]
        self.planned = [number for number, member in enumerate(description.members) if member.plan.arranger]

    def like(self, description: MixDescription) -> Self:
        return type(self)(description, self.members)

    def change_for(self, purpose: str) -> str | None:
        return next(filter(None, (member.change_for(purpose) for member in self.members)), None)

    def chunking_for(self, has_one_shape: bool) -> Chunking:
        """Rows are joined several steps at a time, unless each step has a shape of its own."""
        description = self.description
        rows = len(description.share.rows(description.batch_spec.batch_size))
        row_bytes, tuning = max(each.row_bytes for each in description.members), description.first.arguments.tuning
        most = Chunking.within_budget(rows, row_bytes, tuning, holds_windows=True).batches
        # A power of two divides the period, so the sizes of the chunks repeat too.
        return Chunking(rows, row_bytes, min(1 << most.bit_length() - 1, PERIOD) if has_one_shape else 1)


def paddings_in(member: FilesDescription, batch: Any) -> list[Any]:
    """A value for each part of a batch, in the order of `flatten`. It is `None` for 0 or an empty string."""
    by_name, arguments = {feature.name: feature.padding for feature in member.features}, member.arguments

    def of_selector(selector: Selector | None) -> list[Any]:
        if isinstance(selector, Mapping):
            return [padding for key in sorted(selector) for padding in of_selector(selector[key])]
        padding = by_name[selector] if isinstance(selector, str) else None
        return flatten(padding) if isinstance(padding, dict) else [padding]

    selectors, paddings = vars(member.selectors).values(), list[Any]()
    changes = arguments.transform, None if member.transforms_labels_first else arguments.label_transform, None
    parts = (batch,) if member.selectors.label is None else batch
    for part, selector, change in zip(parts, selectors, changes, strict=False):
        own, count = of_selector(selector), len(flatten(part))
        paddings += own if change is None and len(own) == count else [None] * count
    return paddings
