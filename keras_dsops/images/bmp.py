"""BMP, by the rules of the graph's decoder. Pillow knows only a few layouts of bit masks."""

import struct

import numpy as np

from keras_dsops.images.headers import BMP_CORE_HEADER, UndecodableError

FILE_HEADER = 14
INFO_HEADERS = (40, 52, 56, 64, 108, 124)
WITH_ALPHA_MASK = 56  # The shortest header that has one.
MASKS_END = 70
DEPTHS = (1, 2, 4, 8, 16, 24, 32)
PLAIN, BITFIELDS = 0, 3  # Two of the kinds of compression.
MASKS_OF_16_BITS = (0x7C00, 0x3E0, 0x1F, 0)


def pixels(value: bytes) -> np.ndarray:
    """1 channel if its palette is grey, 4 if it has an alpha mask, and else 3."""
    head = value[:MASKS_END].ljust(MASKS_END, b"\0")
    start, header, width, height, depth, compression, colours, *masks = struct.unpack("<10xIIii2xHI12xI4x4I", head)
    if header == BMP_CORE_HEADER:
        (width, height, depth), compression, colours = struct.unpack_from("<HH2xH", head, 18), PLAIN, 0
    is_top_down, height, width = height < 0, abs(height), abs(width)
    has_masks, row_bytes = compression == BITFIELDS and depth in (16, 32), (width * depth + 31) // 32 * 4
    is_known = header in (BMP_CORE_HEADER, *INFO_HEADERS) and depth in DEPTHS
    if is_known and compression != PLAIN and not has_masks:
        raise UndecodableError("is a compressed BMP, such as one with a palette and RLE. Encode it again, as a PNG")
    if not (is_known and height * width and FILE_HEADER + header <= start <= len(value) - height * row_bytes):
        raise UndecodableError("is a BMP that is cut short or damaged, or unusual. Encode it again, as a PNG")
    rows = np.frombuffer(value, np.uint8, height * row_bytes, start).reshape(height, -1)[:: 1 if is_top_down else -1]
    if depth <= 8:
        entry = 3 if header == BMP_CORE_HEADER else 4
        count = min(colours or 2**depth, 2**depth, (start - FILE_HEADER - header) // entry)
        palette = np.frombuffer(value, np.uint8, count * entry, FILE_HEADER + header).reshape(count, entry)[:, 2::-1]
        return _looked_up(rows, depth, palette)[:, :width]
    whole_bytes = rows[:, : width * depth // 8].reshape(height, width, depth // 8)
    if has_masks:
        return _masked(whole_bytes, masks if header >= WITH_ALPHA_MASK else masks[:3])
    return _masked(whole_bytes, list(MASKS_OF_16_BITS)) if depth == 16 else whole_bytes[..., 2::-1]


def _looked_up(rows: np.ndarray, depth: int, palette: np.ndarray) -> np.ndarray:
    """A table has the pixels that each byte stands for. An index beyond the palette is black."""
    if not len(palette):
        raise UndecodableError("is a BMP that lacks its palette. Encode it again")
    palette = np.pad(palette[:, :1] if np.all(palette == palette[:, :1]) else palette, [(0, 256), (0, 0)])
    table = palette[(np.arange(256)[:, None] >> np.arange(8 - depth, -1, -depth)) % 2**depth]
    return table.take(rows, 0).reshape(len(rows), -1, palette.shape[1])


def _masked(whole_bytes: np.ndarray, masks: list[int]) -> np.ndarray:
    """Each mask picks the bits of one channel, which are stretched to 8. That of alpha may be 0."""
    if not all(masks[:3]):
        raise UndecodableError("is a BMP with an empty mask. Encode it again")
    words = np.ascontiguousarray(whole_bytes).view(f"<u{whole_bytes.shape[2]}")
    used = np.array(list(filter(None, masks)), np.uint32)
    return ((words & used).astype(np.float32) * (255 / used.astype(np.float32)) + 0.5).astype(np.uint8)
