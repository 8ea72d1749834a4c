"""The TFRecord frame: 8 bytes of length, their checksum, the payload, its checksum."""

import contextlib
import struct
from collections.abc import Callable
from typing import Any

import crc32c
import numpy as np

from keras_dsops import storage

HEADER_BYTES = 12
FRAME_OVERHEAD = 16

crc: Callable[..., int] = crc32c.crc32c  # It lets go of the GIL for all but small inputs.

_READ_BYTES = 2**22
_MASK_DELTA = 0xA282EAD8
# CRC is linear, so that of a length below 4 GiB is the XOR of one table entry for each byte.
_ZERO_LENGTH_CRC = np.uint32(crc(bytes(8)))
_LENGTH_TABLES = _ZERO_LENGTH_CRC ^ np.array(
    [[crc(struct.pack("<Q", byte << shift)) for byte in range(256)] for shift in (0, 8, 16, 24)], np.uint32
)


def extend_crc(value: int, data: Any) -> int:
    return crc(data, value)


def crc_of_start(path: str, compression: str, size: int) -> int:
    """Of a file's first `size` bytes, once they are uncompressed."""
    value = 0
    with contextlib.closing(storage.open_stream(path, compression, _READ_BYTES)) as stream:
        for offset in range(0, size, _READ_BYTES):
            value = extend_crc(value, stream.read(min(_READ_BYTES, size - offset)))
    return value


def stored_form(value: int) -> bytes:
    """A CRC as a file holds it."""
    return struct.pack("<I", ((value >> 15 | value << 17) + _MASK_DELTA) & 0xFFFFFFFF)


def _masked_crc(data: bytes) -> bytes:
    return stored_form(crc(data))


def _mask(values: np.ndarray) -> np.ndarray:
    return (values >> 15 | values << 17) + np.uint32(_MASK_DELTA)


def _words(data: bytes) -> np.ndarray:
    """The 32-bit word that starts at each byte."""
    return np.ndarray((max(len(data) - 3, 0),), "<u4", data, strides=(1,))


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _masked_crc(length), payload, _masked_crc(payload)))


def is_header(data: bytes) -> bool:
    return data[8:HEADER_BYTES] == _masked_crc(data[:8])


def has_sound_payload(whole_frame: bytes) -> bool:
    return len(whole_frame) >= FRAME_OVERHEAD and whole_frame[-4:] == _masked_crc(whole_frame[HEADER_BYTES:-4])


def _sound_headers(data: bytes, positions: np.ndarray) -> np.ndarray:
    words = _words(data)
    lengths = words[positions]
    values = np.full(len(positions), _ZERO_LENGTH_CRC)
    for byte, table in enumerate(_LENGTH_TABLES):
        values ^= table[lengths >> 8 * byte & 255]
    return (words[positions + 4] == 0) & (words[positions + 8] == _mask(values))


def find_header(data: bytes) -> int | None:
    """The position of the first sound header."""
    words = _words(data)
    candidates = np.flatnonzero((words[4:-4] == 0) & (words[8:] != 0))
    found = candidates[_sound_headers(data, candidates)]
    return int(found[0]) if len(found) else None
