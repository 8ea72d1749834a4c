"""The grammar of `inputs`, `label` and `sample_weight`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

Selector = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Path = tuple[Any, ...]  # The keys that lead to a part of `[x, y, w]`.


@dataclasses.dataclass(frozen=True)
class Selectors:
    inputs: Selector
    label: Selector | None = None
    sample_weight: Selector | None = None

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
