"""Arrays that refuse the comparisons which NumPy would answer with a silent `False`."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_SORTS: dict[type, str] = {str: "text", bytes: "bytes", type(None): "None"}
_FIXES = {
    "text": "Compare it with a `str`, such as 'NZ'.",
    "bytes": "Some of its values are not UTF-8, so compare it with `bytes`, such as b'NZ'.",
    "numbers": "Compare it with a number.",
}


class Guarded(np.ndarray):
    """A feature's values. What is computed from them is a plain array."""

    _feature = ""

    @classmethod
    def of(cls, array: np.ndarray, feature: str) -> "Guarded":
        guarded = array.view(cls)
        guarded._feature = feature
        return guarded

    def __array_finalize__(self, source: Any) -> None:
        self._feature = getattr(source, "_feature", "")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        self._check(inputs, is_comparison=ufunc in _COMPARISONS)
        return getattr(ufunc, method)(*_plain(inputs), **{name: _plain(value) for name, value in keywords.items()})

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.isin:
            if any(isinstance(argument, Set | Mapping) for argument in arguments):
                raise TypeError("`np.isin` finds nothing in a set or a dict. Pass `list(...)` of it.")
            self._check(arguments[:2], is_comparison=True)
            if len(arguments) == 2 and _sort_of(self) in ("text", "bytes"):
                return _is_among(*_plain(arguments)) != keywords.get("invert", False)
        return super().__array_function__(function, types, _plain(arguments), keywords)

    def _check(self, operands: Sequence[Any], is_comparison: bool) -> None:
        own = _sort_of(self)
        for other in map(_sort_of, operands):
            if own in _FIXES and other not in (own, None) and (is_comparison or {own, other} == {"text", "bytes"}):
                fix = (
                    f"To test for a missing value, use `f.has({self._feature!r})`." if other == "None" else _FIXES[own]
                )
                raise TypeError(f"Feature {self._feature!r} holds {own}, and is compared with {other}. {fix}")


def _is_among(strings: Any, others: Any) -> np.ndarray:
    """NumPy would compare each string with all of the others."""
    wanted, items = set(np.asarray(others, object).ravel().tolist()), np.asarray(strings, object)
    return np.fromiter(map(wanted.__contains__, items.ravel().tolist()), bool).reshape(items.shape)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, Guarded) else value


def _sort_of(value: Any) -> str | None:
    """Judged by the first item. `None` if there is none, or if it is a list."""
    items = np.asarray(_plain(value[:1] if isinstance(value, list | tuple) else value))
    if not items.size:
        return None
    first = items.flat[0]
    sorts = (sort for kind, sort in _SORTS.items() if isinstance(first, kind))
    return next(sorts, "numbers" if isinstance(first, int | float | np.number | np.bool_) else None)
