"""All that is gathered about one feature."""

import collections
import zlib
from typing import Any

import numpy as np

from keras_dsops.decode.written import widened
from keras_dsops.features.headers import image_format, sizes_or_none
from keras_dsops.messages import json_value
from keras_dsops.stats.numbers import Numbers
from keras_dsops.stats.tallies import Sizes, Tally

_COMMONEST = 10
_LONGEST_KEPT = 100
_NUMBERS_AT_A_TIME = 2**21


class Summary:
    """Of the values of one type, since a name may have another in other records.

    Attributes:
        dtype: As a stored schema says, or else as the records hold it.
        records: How many have a value.
        lengths: The values in each of those; in a feature list, the values of all its steps.
        string_sizes: The bytes of each string.
        tally: The values other than NaN and images. Of a long string it has the start and a checksum.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype, self.records = dtype, 0
        self.numbers, self.tally, self.lengths, self.string_sizes = Numbers(), Tally(), Sizes(), Sizes()
        self.formats, self.heights, self.widths = collections.Counter[str](), Sizes(), Sizes()
        self.unreadable_images = 0

    def add(self, counts: np.ndarray, values: np.ndarray | list[bytes]) -> None:
        self.records += int(np.count_nonzero(counts))
        self.lengths.add(counts[counts > 0])
        if isinstance(values, list):
            self._add_strings(values)
            return
        for first in range(0, len(values), _NUMBERS_AT_A_TIME):
            part = widened(values[first : first + _NUMBERS_AT_A_TIME])
            self.numbers.add(part)
            self.tally.add(part[part == part])

    def _add_strings(self, strings: list[bytes]) -> None:
        self.string_sizes.add(np.fromiter(map(len, strings), np.int64))
        formats = {string: image_format(string) for string in set(strings)}
        if images := [string for string in strings if formats[string]]:
            self.formats.update(formats[image] or "" for image in images)
            sizes = [size for size in sizes_or_none(images) if size]
            self.unreadable_images += len(images) - len(sizes)
            self.heights.add([height for height, _ in sizes])
            self.widths.add([width for _, width in sizes])
        self.tally.add([s if len(s) <= _LONGEST_KEPT else _shortened(s) for s in strings if not formats[s]])

    @property
    def is_image(self) -> bool:
        """Text may start like a GIF, but not most of it."""
        return 2 * self.formats.total() > self.string_sizes.counts.total()

    @property
    def is_scalar(self) -> bool:
        return set(self.lengths.counts) == {1}

    def is_categorical(self, most: int) -> bool:
        """Whether it has few values, which repeat."""
        is_whole = self.dtype == "string" or bool(np.all(self.tally.values == np.round(self.tally.values)))
        return is_whole and 0 < (self.tally.distinct or 0) <= min(most, max(self.tally.counts.sum() // 2, 2))

    def report(self) -> dict[str, Any]:
        is_text = self.dtype == "string"
        images = {"heights": self.heights.report(), "widths": self.widths.report(), "formats": dict(self.formats)}
        return {
            "dtype": self.dtype,
            "lengths": self.lengths.report(),
            "numbers": None if is_text else self.numbers.report(),
            "bytes": self.string_sizes.report(),
            "images": images | {"unreadable": self.unreadable_images} if self.is_image else None,
            "distinct": self.tally.distinct,
            "commonest": [
                {"value": json_value(value, self.dtype), "count": count}
                for value, count in self.tally.commonest(_COMMONEST)
            ],
        }


def _shortened(string: bytes) -> bytes:
    return string[:_LONGEST_KEPT].decode(errors="ignore").encode() + b"... (%08x)" % zlib.crc32(string)
