"""Encoded pictures, among them BMPs and GIFs of kinds that Pillow does not write."""

import struct
from io import BytesIO

import numpy as np


def encoded(image, format, **options):
    image.save(buffer := BytesIO(), format, **options)
    return buffer.getvalue()


def bmp(pixels, depth, palette=None, masks=(), header=40, top_down=False, compression=0, colours=None):
    """`pixels` has a number of `depth` bits for each: an index, or the channels as they are stored."""
    height, width = pixels.shape
    if depth <= 8:
        bits = np.unpackbits(pixels.astype(np.uint8)[..., None], axis=-1)[..., -depth:]
        rows = np.packbits(bits.reshape(height, -1), axis=-1)
    else:
        rows = pixels.astype("<u4")[..., None].view(np.uint8)[..., : depth // 8].reshape(height, -1)
    data = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)])[:: 1 if top_down else -1].tobytes()
    entries = [] if palette is None else [bytes(each[::-1].tolist()) + b"\0" * (header > 12) for each in palette]
    if header == 12:
        info = struct.pack("<IHHHH", 12, width, height, 1, depth)
    else:
        sizes = header, width, -height if top_down else height, 1, depth, 3 if masks else compression, len(data)
        info = struct.pack("<IiiHHII8xI4x", *sizes, len(entries) if colours is None else colours)
        info = (info + struct.pack(f"<{len(masks)}I", *masks)).ljust(header, b"\0")
    start = 14 + len(info) + sum(map(len, entries))
    return b"BM" + struct.pack("<I4xI", start + len(data), start) + info + b"".join(entries) + data


def gif(screen, *frames):
    """Its colour 0 is (200, 40, 10). Sizes are `(height, width)`."""
    return b"GIF89a" + struct.pack("<HH", *screen[::-1]) + b"\x80\0\0\xc8\x28\x0a\0\0\0" + b"".join(frames) + b";"


def gif_frame(size, corner=(0, 0)):
    """All of colour 0. Each of its codes stands for one more pixel than the last, so it is tiny."""
    codes, left, run = [(4, 3)], size[0] * size[1], 0
    while left:
        run += 1
        length = min(run, 4091, left)
        codes.append((length + 4 if length > 1 else 0, min(max((run + 4).bit_length(), 3), 12)))
        left -= length
    bits = "".join(f"{code:0{width}b}" for code, width in reversed(codes))
    data = int(bits, 2).to_bytes(len(bits) // 8 + 1, "little")
    blocks = b"".join(bytes([len(data[at : at + 255])]) + data[at : at + 255] for at in range(0, len(data), 255))
    return b"," + struct.pack("<4H", *corner[::-1], *size[::-1]) + b"\0\2" + blocks + b"\0"
