"""What the commands' output has in common."""

import base64
import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keras_dsops.messages import counted, printable
from keras_dsops.records.framing import Damage
from keras_dsops.schema.headers import image_format

VALUES_SHOWN = 8

_BYTES_LOOKED_AT = 2**20
_CHARACTERS_SHOWN = 60


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> Table:
    """Cells are plain text, folded rather than cut."""
    columns = (Column(name, overflow="fold", justify="right" if name in numeric else "left") for name in headers)
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        result.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    return result


def line(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def show_damage(console: Console, damage: list[dict[str, Any]]) -> None:
    for fault in damage:
        line(console, str(Damage(**fault)), "red")


def show_call(console: Console, call: str | None, notes: Sequence[str], variable: str = "") -> None:
    """As Python, so that all of it can be pasted."""
    for note in notes:
        line(console, f"# {note}", "dim")
    if call:
        line(console, f"{variable} = {call}" if variable else call)


def joined(first: list[str], count: int) -> str:
    """The first few of `count` values."""
    return ", ".join(first) + f", ... ({count:,} in all)" * (count > len(first))


def brief(value: Any) -> str:
    """A stored string, or a value from a command's JSON."""
    if isinstance(value, dict) and "base64" in value:
        value = base64.b64decode(value["base64"])
    if isinstance(value, bytes):
        try:
            value, _ = codecs.utf_8_decode(value[:_BYTES_LOOKED_AT], "strict", len(value) <= _BYTES_LOOKED_AT)
        except UnicodeDecodeError:
            return f"<{image_format(value) or 'binary'}, {counted(len(value), 'byte')}>"
    if isinstance(value, str):
        return repr(value[:_CHARACTERS_SHOWN]) + "..." * (len(value) > _CHARACTERS_SHOWN)
    return value["float"] if isinstance(value, dict) else str(value)
