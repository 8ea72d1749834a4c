"""A small table, as text and for notebooks."""

import dataclasses
import html
from collections.abc import Sequence

from keras_dsops.messages import printable


@dataclasses.dataclass(frozen=True, repr=False)
class TextTable:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __repr__(self) -> str:
        rows = [list(map(printable, row)) for row in (self.headers, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        """The classes keep a notebook from reading a user's dollar signs as mathematics."""

        def row(cells: Sequence[str], tag: str) -> str:
            shown = (f'<{tag} style="text-align: left">{html.escape(printable(cell))}</{tag}>' for cell in cells)
            return f"<tr>{''.join(shown)}</tr>"

        head = f"<thead>{row(self.headers, 'th')}</thead>" if self.headers else ""
        body = "".join(row(cells, "td") for cells in self.rows)
        return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'
