"""What the first bytes of an encoded image say. The graph reads them by the same rules, for a whole batch at once."""

import struct

JPEG, PNG, GIF, BMP, WEBP = b"\xff\xd8", b"\x89P", b"GI", b"BM", b"RI"
FORMATS = "JPEG, PNG, GIF, BMP or WebP"
MAX_PIXELS = 2**29 // 3  # TensorFlow decodes up to 2**29 bytes, but may take the memory before it finds that out.
PNG_DEPTH_AT, PNG_COLOURS_AT = 24, 25
BMP_CORE_HEADER = 12  # The size of the oldest kind, whose numbers have 16 bits.
HEAD_BYTES = 32
DAMAGED = "cannot be decoded; it is cut short or damaged, or unusual. Encode it again"

_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG", b"GIF8": "GIF"}
_JPEG_SIZE_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_BARE_MARKERS = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}  # No length follows these.
_JPEG_PIXELS_MARKER = 0xDA


class UndecodableError(ValueError):
    """Its message goes on from "feature 'name'"."""


def image_format(value: bytes) -> str | None:
    """For telling images from other bytes, so it looks at more than the decoder needs to."""
    if value.startswith(BMP) and int.from_bytes(value[2:6], "little") == len(value):
        return "BMP"
    if value.startswith(b"RIFF") and value[8:12] == b"WEBP":
        return "WebP"
    return next((name for signature, name in _SIGNATURES.items() if value.startswith(signature)), None)


def has_16_bits(value: bytes) -> bool:
    return value.startswith(PNG) and value[PNG_DEPTH_AT : PNG_DEPTH_AT + 1] == bytes([16])


def declared_size(value: bytes) -> tuple[int, int]:
    """The height and width. It fails if this is no image, or is too large to decode."""
    size = _jpeg_size(value) if value.startswith(JPEG) else _other_size(value[:HEAD_BYTES].ljust(HEAD_BYTES, b"\0"))
    if size is None:
        no_image = f"holds a value that is not a {FORMATS} image. For raw pixels, use `Tensor`"
        raise UndecodableError(DAMAGED if value.startswith(JPEG) else no_image)
    if size[0] * size[1] > MAX_PIXELS:
        raise UndecodableError(f"declares {size[0] * size[1]} pixels; the limit is {MAX_PIXELS:,}")
    return max(size[0], 1), max(size[1], 1)


def image_size(value: bytes) -> tuple[int, int] | None:
    """`None` where `declared_size` fails."""
    try:
        return declared_size(value)
    except UndecodableError:
        return None


def _jpeg_size(value: bytes) -> tuple[int, ...] | None:
    at = jpeg_size_at(value)
    return None if at is None else struct.unpack_from(">HH", value, at)


def jpeg_size_at(value: bytes) -> int | None:
    """A segment is 0xFF, a marker and a length. All of them must be there, up to the one that has the pixels."""
    size_at, at = None, len(JPEG)
    while 0 <= (at := value.find(0xFF, at)) <= len(value) - 9:
        marker, length, _, height, width = struct.unpack_from(">BHBHH", value, at + 1)
        if marker == _JPEG_PIXELS_MARKER:
            return size_at
        if marker in _JPEG_SIZE_MARKERS and height and width:
            size_at = at + 5
        at += 1 if marker in _JPEG_BARE_MARKERS else 2 + length
    return None


def _other_size(head: bytes) -> tuple[int, ...] | None:
    def number(start: int, count: int, signed: bool = False) -> int:
        return int.from_bytes(head[start : start + count], "little", signed=signed)

    magic, chunk = head[:2], head[12:16]
    if magic == PNG and chunk == b"IHDR":
        return struct.unpack_from(">II", head, 16)[::-1]
    if magic == GIF:
        return number(8, 2), number(6, 2)
    if magic == BMP and head[14] == BMP_CORE_HEADER:
        return number(20, 2), number(18, 2)
    if magic == BMP:  # A negative height means that the top row comes first.
        return abs(number(22, 4, signed=True)), abs(number(18, 4, signed=True))
    webp_sizes = {
        b"VP8 ": (number(28, 2) % 2**14, number(26, 2) % 2**14),
        b"VP8L": (number(21, 4) // 2**14 % 2**14 + 1, number(21, 4) % 2**14 + 1),
        b"VP8X": (number(27, 3) + 1, number(24, 3) + 1),
    }
    return webp_sizes.get(chunk) if magic == WEBP else None
