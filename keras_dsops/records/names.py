"""The names of features, in the arrays in which kernels look them up."""

from collections.abc import Sequence

import numpy as np

from keras_dsops.kernels import layouts

Key = tuple[str, bool]  # A name, and whether it is that of a feature list.


class NameTable:
    """Name `i` of `known` is column `i + 1`. The arrays are described in `kernels/layouts.py`."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        encoded = [name.encode() for name in known]
        sizes = np.array([len(name) for name in encoded], np.int64)
        self.names = np.zeros(len(known) + 1, layouts.NAME)
        self.names["code"] = np.append(-1, sizes * 2)
        self.names["start"][1:] = np.cumsum(sizes) - sizes
        self.spellings = np.frombuffer(b"".join(encoded), np.uint8)
        self.make_room(len(known) + 1, max(2 * len(self.names), 256), len(self.spellings) + 4096)

    def make_room(self, used: int, columns: int, spelling_bytes: int) -> None:
        from keras_dsops.kernels import names

        self.names = np.append(self.names, np.zeros(columns - len(self.names), layouts.NAME))
        self.spellings = np.pad(self.spellings, (0, spelling_bytes - len(self.spellings)))
        self.slots = np.zeros(2 << columns.bit_length(), np.int64)
        names.fill_slots(self.names, self.spellings, self.slots, used)

    def key(self, column: int) -> tuple[Key, bool]:
        """Also whether the name is text. If not, no spec can ask for it."""
        start, _, code, *_ = self.names[column].item()
        spelling = self.spellings[start : start + code // 2].tobytes()
        name = spelling.decode(errors="backslashreplace")
        return (name, bool(code % 2)), name.encode() == spelling
