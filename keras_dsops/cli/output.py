"""What the commands' output has in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keras_dsops.messages import printable
from keras_dsops.records.framing import Damage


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
