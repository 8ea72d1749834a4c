"""PNG. Pillow unpacks the samples, but it checks no checksum of theirs, and keeps 16 bits only of a grey image."""

import io
import struct
import zlib
from typing import NamedTuple

import numpy as np
from PIL import PngImagePlugin

from keras_dsops.images.headers import PNG_COLOURS_AT, PNG_DEPTH_AT, UndecodableError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_IS_OPTIONAL = 0x20  # A bit of the first letter of a chunk's name.


class _Stored(NamedTuple):
    """`samples` are `[height, width, channels]`. Grey levels of under 8 bits are stretched to 8."""

    samples: np.ndarray
    colour_type: int
    stretch: int
    palette: bytes
    transparency: bytes


def pixels(value: bytes, with_alpha: bool = False) -> np.ndarray:
    """`with_alpha` adds that channel to an image that only names a transparent colour."""
    samples, colour_type, stretch, palette, transparency = _read(value)
    if colour_type == _PALETTE:
        colours = np.frombuffer(palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)
        if transparency:
            colours = np.column_stack([colours, np.frombuffer(transparency.ljust(256, b"\xff"), np.uint8)])
        return colours.take(samples[..., 0], 0)
    if not (with_alpha and colour_type in (_GREY, _RGB) and len(transparency) == 2 * samples.shape[2]):
        return samples
    is_opaque = (samples != np.frombuffer(transparency, ">u2") * stretch).any(2)
    return np.dstack([samples, is_opaque.astype(samples.dtype) * np.iinfo(samples.dtype).max])


def ids(value: bytes) -> np.ndarray:
    """Of a mask, as `[height, width, 1]`: the indices into its palette, or its grey levels as they are stored."""
    samples, colour_type, stretch, *_ = _read(value)
    if colour_type in (_RGB, _RGBA) and np.any(samples[..., 1:3] != samples[..., :1]):
        raise UndecodableError("is a mask, but holds colours. Store class ids in a grey or palette PNG")
    return samples[..., :1] // stretch


def encode_16_bits(samples: np.ndarray) -> bytes:
    height, width, channels = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, (_GREY, _GREY_ALPHA, _RGB, _RGBA)[channels - 1])
    rows = b"".join(b"\0" + row.tobytes() for row in samples.astype(">u2"))
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return _SIGNATURE + b"".join((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks)


def _read(value: bytes) -> _Stored:
    chunks, depth, colour_type = _needed_chunks(value), value[PNG_DEPTH_AT], value[PNG_COLOURS_AT]
    contents = {bytes(chunk[4:8]): chunk[8:-4] for chunk in chunks}
    plain = b"".join([value[: len(_SIGNATURE)], *(chunk for chunk in chunks if chunk[4:8] != b"tRNS")])
    palette, transparency = (bytes(contents.get(name, b"")) for name in (b"PLTE", b"tRNS"))
    if colour_type == _PALETTE and not palette:
        raise ValueError("It lacks its palette.")

    def unpacked(raw_mode: str | None = None) -> np.ndarray:
        image = PngImagePlugin.PngImageFile(io.BytesIO(plain))
        image.tile = [tile._replace(args=raw_mode or tile.args) for tile in image.tile]
        return np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))

    if depth < 16 or colour_type == _GREY:
        samples = unpacked()
    elif colour_type == _GREY_ALPHA:  # Its four bytes are read as four channels.
        samples = unpacked("RGBA").view(">u2").astype(np.uint16)
    else:  # Once for the high bytes, and once for the low ones.
        samples = unpacked().astype(np.uint16) << 8 | unpacked("RGB;16L" if colour_type == _RGB else "RGBA;16L")
    stretch = 255 // (2**depth - 1) if colour_type == _GREY and depth < 8 else 1
    return _Stored(samples, colour_type, stretch, palette, transparency[:256])


def _needed_chunks(value: bytes) -> list[memoryview]:
    """A chunk is its length, its name, its data and a checksum."""
    chunks, start, name = [], len(_SIGNATURE), b""
    while name != b"IEND":
        size, name = struct.unpack_from(">I4s", value, start)
        chunk, start = memoryview(value)[start : start + size + 12], start + size + 12
        is_needed = not name[0] & _IS_OPTIONAL
        if is_needed or name == b"tRNS":
            if len(chunk) == size + 12 and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
                chunks.append(chunk)
            elif is_needed:
                raise ValueError("A checksum does not match.")
    return chunks
