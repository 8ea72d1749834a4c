"""A small table, as text, for a terminal and for notebooks."""

import dataclasses
import html
import textwrap
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from keras_dsops.messages import printable

_GAP = "  "
_NARROWEST_FOLD = 20


@dataclasses.dataclass(frozen=True, repr=False)
class TextTable:
    """Cells are plain text or counts. The columns whose headers are among `numeric` are aligned to the right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Collection[str] = ()

    def __repr__(self) -> str:
        return "\n".join(_GAP.join(cells).rstrip() for cells in self._aligned())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        """In a terminal that is too narrow, the last column is folded."""
        for number, (*cells, last) in enumerate(self._aligned()):
            start = "".join(cell + _GAP for cell in cells)
            if _NARROWEST_FOLD <= (room := options.max_width - cell_len(start)) < len(last):
                last = f"\n{' ' * cell_len(start)}".join(textwrap.wrap(last, room))
            yield Text((start + last).rstrip(), "bold" if self.headers and not number else "")

    def _aligned(self) -> Iterator[tuple[str, ...]]:
        rows = [list(map(_as_text, row)) for row in (self.headers, *self.rows) if row]
        columns = []
        for cells in zip(*rows, strict=True):
            width, align = max(map(cell_len, cells)), str.rjust if cells[0] in self.numeric else str.ljust
            columns.append([align(cell, width + len(cell) - cell_len(cell)) for cell in cells])
        return zip(*columns, strict=True)

    def _repr_html_(self) -> str:
        """The classes keep a notebook from reading a user's dollar signs as mathematics."""

        def row(cells: Sequence[object], tag: str) -> str:
            shown = (f'<{tag} style="text-align: left">{html.escape(_as_text(cell))}</{tag}>' for cell in cells)
            return f"<tr>{''.join(shown)}</tr>"

        head = f"<thead>{row(self.headers, 'th')}</thead>" if self.headers else ""
        body = "".join(row(cells, "td") for cells in self.rows)
        return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'


def _as_text(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else printable(str(cell))
