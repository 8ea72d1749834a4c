"""What tells one state of a file from another."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

# What fsspec's drivers call an object's version, best first.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "Last-Modified", "mtime")


class Stamp(NamedTuple):
    """Changes whenever the file does.

    A store's times say nothing reliable. There, `modified` is a digest of the object's name, and `changed` one of its
    ETag or generation.
    """

    size: int
    modified: int
    changed: int

    def is_replaced_by(self, newer: "Stamp") -> bool:
        """For objects: whether it is another version under the same name, and so not a copy that was made elsewhere."""
        return self.modified == newer.modified and self != newer


def stamp_of_object(path: str, details: Mapping[str, Any]) -> Stamp:
    version = next((str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key)), "")
    return Stamp(details["size"], _digest(path.partition("://")[2]), _digest(version))


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:7])
