"""Which rule a validation split follows. A position keeps the sides that it was saved with.

Up to release 0.2.0 they followed the names of the files. Other sides mean other records and another length, so a
dataset that is given such a position is built again in place, and so is all that was made from it.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

VERSION = 2
_BY_NAME = 1


class Follower(Protocol):
    def _rebuild(self) -> None: ...


class Sides:
    """Shared by the datasets of one call. They are rebuilt in the order in which they were made."""

    def __init__(self) -> None:
        self.version = VERSION
        self._followers = weakref.WeakKeyDictionary[Follower, None]()

    @property
    def are_by_name(self) -> bool:
        return self.version == _BY_NAME

    def add(self, follower: Follower) -> None:
        self._followers[follower] = None

    def switch(self, version: int) -> None:
        if version != self.version:
            self.version = version
            for follower in list(self._followers):
                follower._rebuild()


def fact_of(all_sides: Sequence[Sides]) -> int | None:
    """What a position says of them. Those of the first version say nothing."""
    return VERSION if any(not sides.are_by_name for sides in all_sides) else None


def version_in(facts: Mapping[str, Any]) -> int:
    return VERSION if facts.get("sides") else _BY_NAME


@contextlib.contextmanager
def switched(all_sides: Sequence[Sides], version: int) -> Iterator[None]:
    """They stay switched, unless there is an error."""
    before = [sides.version for sides in all_sides]
    try:
        for sides in all_sides:
            sides.switch(version)
        yield
    except BaseException:
        for sides, old in zip(all_sides, before, strict=True):
            sides.switch(old)
        raise
