"""The rules that have changed since release 0.2.0. A position keeps those that it was saved under.

The sides of a validation split followed the names of the files, and compressed files were read front to back. Another
rule means other records, another order or another length. So a dataset that is given such a position is built again in
place, and so is all that was made from it.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

# The fact that a position has if it was saved under the new rule.
SIDES, COMPRESSED_BLOCKS = "sides", "compressed_blocks"


class Follower(Protocol):
    def _rebuild(self) -> None: ...


class Rule:
    """Shared by the datasets of one call. They are rebuilt in the order in which they were made."""

    def __init__(self, fact: str) -> None:
        self.fact, self.is_new = fact, True
        self._followers = weakref.WeakKeyDictionary[Follower, None]()

    def add(self, follower: Follower) -> None:
        self._followers[follower] = None

    def follow(self, facts: Mapping[str, Any]) -> None:
        """`facts` are those of a position."""
        if bool(facts.get(self.fact)) != self.is_new:
            self.is_new = not self.is_new
            for follower in list(self._followers):
                follower._rebuild()


def is_new(rules: Sequence[Rule], fact: str) -> bool:
    return any(rule.fact == fact and rule.is_new for rule in rules)


@contextlib.contextmanager
def following(rules: Sequence[Rule], facts: Mapping[str, Any]) -> Iterator[None]:
    """They stay switched, unless there is an error."""
    before = [{rule.fact: rule.is_new} for rule in rules]
    try:
        for rule in rules:
            rule.follow(facts)
        yield
    except BaseException:
        for rule, own in zip(rules, before, strict=True):
            rule.follow(own)
        raise
