"""Shows a batch as pictures if it has any, and else as a table."""

import sys
from collections.abc import Sequence

from keras_dsops import storage
from keras_dsops.showing import gallery
from keras_dsops.showing.parts import Part
from keras_dsops.tables import TextTable

_ROLES = ("", " (label)", " (weight)")
_WIDEST = 120


def show_batch(parts: Sequence[Part], rows: int, path: storage.Path | None) -> None:
    if gallery.images_in(parts):
        gallery.draw(parts, rows, path)
        return
    if path is not None:
        raise ValueError("`path` is for a picture, but the batch has no image. Give one a spec, such as `Image(224)`.")
    count = min(rows, *(len(part.values) for part in parts if not isinstance(part.values, dict)))
    columns = [[part.name + _ROLES[part.role], *map(part.text, range(count))] for part in parts]
    headers, *cells = zip(*columns, strict=True)
    table, ipython = TextTable(headers, cells), sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display(table)
    elif sum(max(map(len, column)) + 2 for column in columns) <= _WIDEST:
        print(table)
    else:  # A terminal would fold the lines, so each feature gets one.
        longest = sorted(max(map(len, column)) for column in columns)[-1] + 2
        print(TextTable((), [column[: max(_WIDEST // longest, 2)] for column in columns]))
