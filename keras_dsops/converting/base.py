"""What every input of `convert` gives."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_dsops import storage
from keras_dsops.schema.schema import Schema
from keras_dsops.writing.frames import Frames

_CLUTTER = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "ehthumbs.db", "__pycache__", "_keras_dsops"}
_CLUTTER |= {name.lower() for name in storage.SYSTEM_DIRECTORIES}


class Input(NamedTuple):
    """Some records to write.

    Attributes:
        files: Those that a write could replace.
        length: The number of records, if it is known; `estimate` is for the progress bar if not.
        schema, left_out: Complete once `records` is read. The second has a path and a cause for each, and
            grows as they are found.
    """

    files: list[str]
    records: Iterable[Frames]
    length: int | None
    schema: Callable[[], Schema]
    left_out: list[tuple[str, str]]
    estimate: int | None = None


def is_clutter(name: str) -> bool:
    """Whether a system or a tool made this file or folder."""
    return name.startswith(".") or name.lower() in _CLUTTER or name.endswith((":Zone.Identifier", "_$folder$"))
