"""Private names of Keras. Each is looked up when it is needed, and one that has moved is an error that says so."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

import keras

from keras_dsops.internals.keras_input import OTHER_VERSIONS


class UnsupportedKerasError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Keras {keras.__version__} has no `{name}`, which this needs. {OTHER_VERSIONS}")


@functools.cache
def private(*paths: str) -> Any:
    """The first that exists of these names within `keras.src`."""
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"keras.src.{path}")
    raise UnsupportedKerasError(paths[0])


def replace(target: Any, **replacements: Any) -> None:
    """Gives one object other attributes or methods, unseen by Keras's tracking of attributes.

    Keras would ignore a name that it no longer has, so that is an error.
    """
    for name in replacements:
        if not hasattr(target, name):
            raise UnsupportedKerasError(f"{type(target).__name__}.{name}")
    vars(target).update(replacements)


@contextlib.contextmanager
def overriding(target: Any, **replacements: Any) -> Iterator[None]:
    """`replace`, for a while."""
    attributes = vars(target)
    hidden = {name: attributes[name] for name in replacements if name in attributes}
    replace(target, **replacements)
    try:
        yield
    finally:
        for name in replacements:
            del attributes[name]
        attributes.update(hidden)


def twin_of(target: Any, kind: type | None = None, **replacements: Any) -> Any:
    """A copy that shares its variables, and may be of another class."""
    twin: Any = object.__new__(kind or type(target))
    vars(twin).update(vars(target))
    replace(twin, **replacements)
    return twin
