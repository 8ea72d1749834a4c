"""Bytes: paths, files and compression."""

from keras_dsops.storage.files import (
    MISSING,
    Stamp,
    fill,
    is_temporary,
    naming_errors,
    open_file,
    read_file,
    read_into,
    remove,
    replacing,
    stamp,
    sync,
    temporary_name,
)
from keras_dsops.storage.paths import Path, absolute, is_local, normalise
from keras_dsops.storage.streams import InflateError, Inflater, Stream, open_stream

__all__ = [
    "MISSING",
    "InflateError",
    "Inflater",
    "Path",
    "Stamp",
    "Stream",
    "absolute",
    "fill",
    "is_local",
    "is_temporary",
    "naming_errors",
    "normalise",
    "open_file",
    "open_stream",
    "read_file",
    "read_into",
    "remove",
    "replacing",
    "stamp",
    "sync",
    "temporary_name",
]
