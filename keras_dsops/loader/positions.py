"""A place in a dataset's epochs, as a small JSON value."""

from typing import Any

from keras_dsops.loader import sides
from keras_dsops.loader.cursor import Cursor
from keras_dsops.messages import check_int, differences, warn
from keras_dsops.tfdata.recipe import Recipe

VERSION = 1

# A position leaves them out if they are `None`.
_OPTIONAL_FACTS = dict.fromkeys(("chosen_records", "sides", "sample", "batching"))


class Positions:
    """Describes and restores the places of one dataset.

    A streamed pass leaves an index, so the next run finds the same files indexed. If it then seeks a position that was
    saved while streaming, it takes on the streamed order, and describes its positions as that run did.
    """

    def __init__(self, recipe: Recipe, cursor: Cursor) -> None:
        self._recipe, self._ordering, self.cursor = recipe, recipe, cursor

    def follow(self, recipe: Recipe) -> None:
        """For a dataset that was rebuilt."""
        self._recipe = self._ordering = recipe

    @property
    def has_sides(self) -> bool:
        return bool(self._recipe.sides)

    def take_sides_of(self, position: dict[str, Any]) -> None:
        for each in self._recipe.sides:
            each.switch(sides.version_in(position["data"]))

    @property
    def facts(self) -> dict[str, Any]:
        """All but the seed that decides which values each batch holds."""
        return self._ordering.facts()

    @property
    def known_steps(self) -> int | None:
        """The length of an epoch. For streamed files too, once a pass has reached their end."""
        plan, records = self._recipe.plan, self.counted_records
        return plan.batch_spec.steps_for(records) if plan.steps is None and records is not None else plan.steps

    @property
    def counted_records(self) -> int | None:
        return self._recipe.source.counted_records

    def recall_count(self, records: int | None) -> None:
        """Takes what an earlier run counted, for a source that does not know."""
        if self._recipe.source.num_records is None:
            self._recipe.source.counted_records = records

    @property
    def cause_of_unfixed_order(self) -> str | None:
        return self._recipe.cause_of_unfixed_order

    def refuse_unfixed_order(self) -> None:
        if cause := self.cause_of_unfixed_order:
            raise ValueError(
                f"With {cause}, batches come in no fixed order, so a count of steps does not say which records are "
                "left. Do without it to resume exactly."
            )

    def describe(self, epoch: int, step: int) -> dict[str, Any]:
        facts = {name: value for name, value in self.facts.items() if value or name not in _OPTIONAL_FACTS}
        return {"version": VERSION, "seed": self.cursor.seed, "epoch": epoch, "step": step, "data": facts}

    def current(self, steps: int | None) -> dict[str, Any]:
        self.refuse_unfixed_order()
        leader = self.cursor.leader
        epoch, step = leader.next_start(current_is_over=True)
        if (current := leader.current) is not None:
            if steps is None and current.delivered is None:
                raise ValueError(
                    "Batches are counted only when the dataset itself is read outside `tf.function`. "
                    "Pass `steps`, the number taken from this pass."
                )
            taken = (current.delivered or 0) if steps is None else check_int("steps", steps, 0, 2**62)
            if current.step + taken != self.known_steps:
                epoch, step = current.epoch, current.step + taken
        return self.describe(epoch, step)

    def seek(self, position: Any) -> None:
        """Makes the next pass start there, if the position is one of this dataset."""
        self.refuse_unfixed_order()
        if not isinstance(position, dict) or not position.keys() >= {"version", "seed", "epoch", "step", "data"}:
            raise ValueError(f"`position` must be a value from `get_position`. Received: {position!r}")
        if position["version"] != VERSION:
            raise ValueError(f"The position has version {position['version']!r}, not {VERSION}. Upgrade keras_dsops.")
        with sides.switched(self._recipe.sides, sides.version_in(position["data"])):
            self._seek(position)

    def _seek(self, position: dict[str, Any]) -> None:
        seed, steps = check_int("seed", position["seed"], -(2**63), 2**64 - 1), self._recipe.plan.steps
        ordering = self._recipe if position["data"].get("indexed", True) else self._streamed_twin()
        current = ordering.facts() | {"seed": self.cursor.seed if self.cursor.is_seeded else seed}
        saved, step = _OPTIONAL_FACTS | position["data"] | {"seed": seed}, position["step"]
        if "lost_records" in current and "lost_records" not in saved:
            warn(
                "This position is from release 0.1.0, in which a damaged record moved others in or out of a split. "
                "The split has been corrected, so this one epoch may repeat some records and miss others."
            )
            saved, step = saved | {"records": current["records"]}, min(step, steps or step)
        if changes := differences(saved, current, "was", "is"):
            raise ValueError(
                f"The position was saved for other data or arguments: {changes}. Change them back, or start afresh."
            )
        epoch, step = check_int("epoch", position["epoch"], 0, 2**62), check_int("step", step, 0, steps or 2**62)
        if not self._recipe.source.follow(None if ordering is self._recipe else ordering.source):
            raise ValueError(
                "The position was saved while the files were streamed, which `cache`, `service` and the portable "
                "reader cannot do. Leave those out, or start afresh."
            )
        self._ordering = ordering
        self.cursor.seek(seed, epoch, step)

    def _streamed_twin(self) -> Recipe:
        recipe = self._recipe
        if not (recipe.source.can_seek and recipe.twin):
            return recipe
        twin = recipe.twin()
        if twin.parser.column_specs != recipe.parser.column_specs:
            raise ValueError(
                "The position was saved while the files were streamed, and their index shows other features than the "
                "sample did. Pass `index=False` to carry on as before, or start afresh."
            )
        return twin
