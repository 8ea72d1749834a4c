"""A place in a dataset's epochs, as a small JSON value."""

from typing import Any

from keras_dsops.messages import check_int, differences, warn
from keras_dsops.pipeline.cursor import Cursor
from keras_dsops.pipeline.recipe import Recipe

VERSION = 1


def cause_of_unfixed_order(recipe: Recipe) -> str | None:
    if not recipe.tuning.deterministic:
        return "`Tuning(deterministic=False)`"
    return "`service` with `shuffle=True`" if recipe.service and recipe.shuffle else None


def refuse_unfixed_order(recipe: Recipe) -> None:
    if cause := cause_of_unfixed_order(recipe):
        raise ValueError(
            f"With {cause}, batches come in no fixed order, so a count of steps does not say which records are "
            "left. Do without it to resume exactly."
        )


def describe_position(recipe: Recipe, seed: int, epoch: int, step: int) -> dict[str, Any]:
    return {"version": VERSION, "seed": seed, "epoch": epoch, "step": step, "data": recipe.facts()}


def current_position(recipe: Recipe, cursor: Cursor, steps: int | None) -> dict[str, Any]:
    refuse_unfixed_order(recipe)
    leader = cursor.leader
    epoch, step = leader.next_start(current_is_over=True)
    if (current := leader.current) is not None:
        if steps is None and current.delivered is None:
            raise ValueError(
                "Batches are counted only when the dataset itself is read outside `tf.function`. "
                "Pass `steps`, the number taken from this pass."
            )
        taken = (current.delivered or 0) if steps is None else check_int("steps", steps, 0, 2**62)
        if current.step + taken != recipe.known_steps:
            epoch, step = current.epoch, current.step + taken
    return describe_position(recipe, cursor.seed, epoch, step)


def check_position(recipe: Recipe, cursor: Cursor, position: Any) -> tuple[int, int, int]:
    """The seed, epoch and step, if the position is one of this dataset."""
    refuse_unfixed_order(recipe)
    if not isinstance(position, dict) or not position.keys() >= {"version", "seed", "epoch", "step", "data"}:
        raise ValueError(f"`position` must be a value from `get_position`. Received: {position!r}")
    if position["version"] != VERSION:
        raise ValueError(f"The position has version {position['version']!r}, not {VERSION}. Upgrade keras_dsops.")
    seed = check_int("seed", position["seed"], -(2**63), 2**64 - 1)
    current = recipe.facts() | {"seed": cursor.seed if cursor.is_seeded else seed}
    saved, step = position["data"] | {"seed": seed}, position["step"]
    if "lost_records" in current and "lost_records" not in saved:
        warn(
            "This position is from release 0.1.0, in which a damaged record moved others in or out of a split. "
            "The split has been corrected, so this one epoch may repeat some records and miss others."
        )
        saved, step = saved | {"records": current["records"]}, min(step, recipe.steps or step)
    if changes := differences(saved, current, "was", "is"):
        raise ValueError(
            f"The position was saved for other data or arguments: {changes}. Change them back, or start afresh."
        )
    return (
        seed,
        check_int("epoch", position["epoch"], 0, 2**62),
        check_int("step", step, 0, recipe.steps or 2**62),
    )
