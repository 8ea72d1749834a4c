"""The grammar of `inputs`, `label` and `sample_weight`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

Selector = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Path = tuple[Any, ...]  # The keys that lead to a part of `[x, y, w]`.


@dataclasses.dataclass(frozen=True)
class Selectors:
    inputs: Selector
    label: Selector | None = None
    sample_weight: Selector | None = None

    def assemble(self, features: Mapping[str, Any]) -> tuple[Any, ...]:
        """`(x,)`, `(x, y)` or `(x, y, w)`."""
        selectors = (self.inputs, self.label, self.sample_weight)
        return tuple(select(selector, features) for selector in selectors if selector is not None)

    def parts(self) -> dict[Path, str | Sequence[str]]:
        """The name, or the names side by side, that each part is made of."""
        parts: dict[Path, Any] = {}
        for role, selector in enumerate((self.inputs, self.label, self.sample_weight)):
            if isinstance(selector, Mapping):
                parts |= {(role, key): part for key, part in selector.items()}
            elif selector is not None:
                parts[role,] = selector
        return parts

    def paths(self) -> dict[Path, str]:
        """Where each feature lies that stands alone."""
        return {path: part for path, part in self.parts().items() if isinstance(part, str)}


def names_in(selector: object, argument: str, nested: bool = False) -> list[str]:
    if selector is None and not nested:
        return []
    if isinstance(selector, str):
        return [selector]
    if isinstance(selector, Mapping) and selector and not nested and all(isinstance(key, str) for key in selector):
        return [name for part in selector.values() for name in names_in(part, argument, True)]
    if isinstance(selector, list | tuple) and selector and all(isinstance(name, str) for name in selector):
        return list(selector)
    raise TypeError(f"`{argument}` must be a feature name, a list of names, or a dict of those. Received: {selector!r}")


def select(selector: Selector, features: Mapping[str, Any]) -> Any:
    if isinstance(selector, str):
        return features[selector]
    if isinstance(selector, Mapping):
        return {key: select(part, features) for key, part in selector.items()}
    return _side_by_side(list(selector), [features[name] for name in selector])


def _side_by_side(names: list[str], columns: list[Any]) -> tf.Tensor:
    for name, column in zip(names, columns, strict=True):
        if not isinstance(column, tf.Tensor) or not column.shape[1:].is_fully_defined():
            raise ValueError(f"Feature {name!r} varies in length, so it cannot be put beside others. Use a dict.")
        if (column.dtype == tf.string) != (columns[0].dtype == tf.string):
            raise ValueError(
                f"Features {names[0]!r} and {name!r} cannot be put side by side, as one holds strings. "
                "Use a dict, such as {'numbers': [...], 'text': ...}."
            )
    dtypes = {column.dtype for column in columns}
    if len(dtypes) > 1:
        common = tf.float32 if any(dtype.is_floating for dtype in dtypes) else tf.int64
        columns = [tf.cast(column, common) for column in columns]
    if all(column.shape.rank == 1 for column in columns):
        # Whole-column copies and one transpose are much faster than a stack along the last axis.
        return tf.transpose(tf.stack(columns))
    return tf.concat([tf.reshape(column, [-1, column.shape[1:].num_elements()]) for column in columns], 1)
