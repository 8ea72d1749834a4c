"""A local folder with a folder of images for each class, or with images alone.

MERGED: Turns a photo as its EXIF orientation says, since TensorFlow's decoders ignore that.
"""

import io
import os
import pathlib
import struct
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image
import tensorflow as tf
from PIL import ExifTags, JpegImagePlugin

from keras_dsops import storage, threads
from keras_dsops.messages import DataError, listing, text_of, warn
from keras_dsops.records.framing import MAX_RECORD_BYTES
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.headers import BMP, FORMATS, PNG_DEPTH_AT, image_format
from keras_dsops.schema.pictures import Image
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema
from keras_dsops.tools.converting.classes import has_classes
from keras_dsops.tools.converting.sources import Input, Snapshot, files_under, is_clutter
from keras_dsops.writing.encoder import Encoder

_EXIF_MARKS = {"JPEG": b"Exif\0\0", "PNG": b"eXIf", "WebP": b"EXIF"}
_TURNS = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}
_JPEG_QUALITY = 95
_FULL_COLOUR, _HALVED_BOTH_WAYS = 0, 2  # Pillow's numbers for 4:4:4 and 4:2:0.


def upright(encoded: bytes) -> bytes:
    """The same bytes if they need no turn. Else a JPEG gives a JPEG, and others a PNG, with no orientation in it."""
    kind = image_format(encoded)
    if kind not in _EXIF_MARKS or _EXIF_MARKS[kind] not in encoded:
        return encoded
    with PIL.Image.open(io.BytesIO(encoded)) as stored:
        if kind == "PNG":  # Its EXIF may follow the pixels.
            stored.load()
        if (turn := _turn_in(stored.info.get("exif", b""))) is None:
            return encoded
        if kind == "PNG" and encoded[PNG_DEPTH_AT] == 16:
            return _turned_png_of_16_bits(encoded, turn)
        turned, file = stored.transpose(turn), io.BytesIO()
        if kind == "JPEG":
            sampling = _HALVED_BOTH_WAYS if JpegImagePlugin.get_sampling(stored) == _HALVED_BOTH_WAYS else _FULL_COLOUR
            turned.save(
                file, kind, quality=_JPEG_QUALITY, subsampling=sampling, icc_profile=stored.info.get("icc_profile")
            )
        else:
            turned.save(file, "PNG")
        return file.getvalue()


def _turn_in(exif: bytes) -> PIL.Image.Transpose | None:
    """If the EXIF data is damaged, viewers too show the photo as it is stored."""
    tags = PIL.Image.Exif()
    try:
        tags.load(exif)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None


def _turned_png_of_16_bits(encoded: bytes, turn: PIL.Image.Transpose) -> bytes:
    """Pillow keeps 16 bits only in an image of one channel."""
    with tf.device("CPU"):
        channels = np.moveaxis(tf.io.decode_png(encoded, dtype=tf.uint16).numpy(), -1, 0)
        turned = [np.asarray(PIL.Image.fromarray(channel).transpose(turn)) for channel in channels]
        return tf.io.encode_png(np.dstack(turned)).numpy()


_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"}
_HEAD_BYTES = 12
_FILES_PER_CORE = 8
_NO_IMAGE = f"it is not a {FORMATS} image"


def has_images(folder: str) -> bool:
    return any(map(_looks_like_image, _files_in(folder)))


def _looks_like_image(path: str) -> bool:
    if pathlib.PurePath(path).suffix.lower() in _SUFFIXES:
        return True
    if not os.path.isfile(path):
        return False
    try:
        head = storage.read_file(path, size=_HEAD_BYTES)
    except OSError:
        return True  # Reading it in full gives the cause.
    # A BMP's signature is so short that it counts only together with the file's size, which follows it.
    is_bmp = head.startswith(BMP) and int.from_bytes(head[2:6], "little") == os.path.getsize(path)
    return is_bmp or image_format(head) is not None


def _classes_in(folder: str, paths: list[str], images: list[str], are_classes: bool | None) -> list[str]:
    """The folders at the top that are empty or hold images, if those are classes."""
    with os.scandir(folder) as entries:
        folders = {entry.name for entry in entries if entry.is_dir() and not is_clutter(entry.name)}
    empty, homes = folders - set(map(_home_of, paths)), set(map(_home_of, images)) - {""}
    if are_classes is None:
        are_classes = has_classes(folder, list(map(pathlib.PurePath, images)), empty)
    elif are_classes and not homes:
        raise ValueError(f"No folder in {folder!r} holds an image, so there are no classes. Leave out `--classes`.")
    return sorted(set(map(_as_text, homes | empty))) if are_classes else []


def _home_of(path: str) -> str:
    """The folder at the top that holds it, or "" if it lies at the top itself."""
    return path.partition(os.sep)[0] if os.sep in path else ""


def folder_input(folder: str, random: np.random.Generator | None, are_classes: bool | None) -> Input:
    """It is shuffled by `random` as a list of names, which needs no temporary file."""
    if not (storage.is_local(folder) and os.path.isdir(folder)):
        raise ValueError(f"Images must be in one local folder, and {folder!r} is none.")
    paths = [os.path.relpath(path, folder) for path in _files_in(folder)]
    # What needs no decoding is found first, so that an error can come at once, and with the number of such files.
    faults = {path: _NO_IMAGE for path in paths if not _looks_like_image(os.path.join(folder, path))}
    classes = _classes_in(folder, paths, [path for path in paths if path not in faults], are_classes)
    faults = {path: "it is in no class's folder" for path in paths if classes and not _home_of(path)} | faults
    images = [path for path in paths if path not in faults]
    if random is not None:
        random.shuffle(images)
    encoder, left_out, filled = Encoder(), [(_as_text(path), cause) for path, cause in faults.items()], set[str]()
    judge = feature_of("image", Image(1, dtype="float32"))  # Floats have room for any depth.

    def read(part: list[str]) -> list[bytes | str]:
        with warnings.catch_warnings():  # Here, since it is not safe in threads.
            warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes that `judge` has allowed.
            return threads.in_parallel(lambda path: _image_or_fault(folder, path, judge), part, threads.cores())

    def records() -> Iterator[dict[str, Any]]:
        step = _FILES_PER_CORE * threads.cores()
        for part in (images[first : first + step] for first in range(0, len(images), step)):
            for path, image in zip(part, read(part), strict=True):
                if isinstance(image, str):
                    left_out.append((_as_text(path), image))
                    continue
                filled.add(label := _as_text(_home_of(path)))
                yield {"image": image, "path": _as_text(path.replace(os.sep, "/"))} | (
                    {"label": label} if classes else {}
                )
        if not filled:
            example = f" For example, {left_out[0][0]!r}: {left_out[0][1]}." if left_out else ""
            raise DataError(f"{folder!r} holds no image that can be read.{example}")

    def schema() -> Schema:
        if empty := [name for name in classes if name not in filled]:
            warn(f"These classes have no image, but keep their numbers: {listing(empty)}.")
        written = encoder.finish()
        return Schema({**written, "label": ClassLabel(classes, of=written["label"])}) if classes else written

    snapshot = Snapshot([os.path.join(folder, path) for path in images])
    return Input([], snapshot.guarding(encoder.encode(records())), None, schema, left_out, len(images))


def _files_in(folder: str) -> Iterator[str]:
    return files_under(folder, lambda name: not is_clutter(name))


def _as_text(name: str) -> str:
    """macOS stores an accent apart from its letter, so that the name would not equal the one that is typed."""
    return unicodedata.normalize("NFC", text_of(os.fsencode(name)))


def _image_or_fault(folder: str, name: str, judge: Feature) -> bytes | str:
    path = pathlib.Path(folder, name)
    try:
        if not path.is_file():
            return "it is a broken link, a pipe or a device"
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not (image_format(head) or head.startswith(BMP)):
                return _NO_IMAGE if head else "it is empty"
            if path.stat().st_size > MAX_RECORD_BYTES - 2**16:
                return f"it is too large for a record, whose limit is {MAX_RECORD_BYTES:,} bytes"
            image = head + file.read()
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    if fault := judge.fault_in(image):
        return fault.replace(f"feature {judge.name!r}", "it")
    try:
        return upright(image)
    except (OSError, SyntaxError, ValueError):  # Pillow raises each of these for damage.
        return "it is damaged, so it cannot be turned as its EXIF data says. Encode it again"
