"""A pandas index, as features."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def level_names(names: Sequence[Any], holds_integers: bool) -> list[Any]:
    """As `reset_index` names them. There are none for row numbers: one level of integers with no name."""
    if len(names) == 1 and names[0] is None:
        return [] if holds_integers else ["index"]
    return [f"level_{level}" if name is None else name for level, name in enumerate(names)]


def clash(name: str) -> ValueError:
    return ValueError(
        f"The index of `data` would be written as {name!r}, but a column or another index of that name has other "
        "values. Rename it with pandas's `rename_axis`, or leave it out with `reset_index(drop=True)`."
    )


def with_indexes(columns: Mapping[str, Any], holders: Iterable[Any]) -> dict[Any, Any]:
    """Adds the index of each DataFrame or Series among `holders`. One that repeats a column is written once."""
    pandas, columns, seen = sys.modules.get("pandas"), dict(columns), None
    for holder in holders:
        if not (pandas and isinstance(holder, pandas.DataFrame | pandas.Series)):
            continue
        if seen is not None and holder.index.is_(seen) and holder.index.names == seen.names:
            continue
        index = seen = holder.index
        for level, name in enumerate(level_names(index.names, index.inferred_type in ("integer", "empty"))):
            values = index.get_level_values(level)
            if (other := columns.setdefault(name, values)) is values:
                continue
            if not values.equals(pandas.Index(other if hasattr(other, "isna") else pandas.Series(list(other)))):
                raise clash(name)
    return columns
