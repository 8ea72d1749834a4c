"""A local folder with a folder of images for each class, or with images alone."""

import collections
import os
import pathlib
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_dsops import storage, threads
from keras_dsops.converting.base import Input, is_clutter
from keras_dsops.features.class_label import ClassLabel
from keras_dsops.features.headers import FORMATS, image_format
from keras_dsops.features.image import Image, ImageFeature
from keras_dsops.messages import DataError, listing, text_of, warn
from keras_dsops.records.framing import MAX_RECORD_BYTES
from keras_dsops.records.splits import is_split_name
from keras_dsops.schema.schema import Schema
from keras_dsops.writing.encoder import Encoder

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"}
_HEAD_BYTES = 12
_FILES_PER_CORE = 8


def has_images(folder: str) -> bool:
    return any(map(_looks_like_image, _files_in(folder)))


def _looks_like_image(path: str) -> bool:
    if pathlib.PurePath(path).suffix.lower() in _SUFFIXES:
        return True
    return os.path.isfile(path) and image_format(storage.read_file(path, size=_HEAD_BYTES)) is not None


def _classes_in(folder: str, paths: list[str]) -> list[str]:
    """The folders that are empty or hold images; none if all images lie at the top."""
    homes = collections.Counter(
        path.partition(os.sep)[0] * (os.sep in path) for path in paths if _looks_like_image(os.path.join(folder, path))
    )
    at_top = homes.pop("", 0)
    if (splits := list(filter(is_split_name, homes))) and len(splits) >= min(len(homes), 2):
        raise ValueError(
            f"{folder!r} holds the splits {listing(splits)}, not classes. Convert each, as in "
            f"{os.path.join(folder, splits[-1])!r}, and read the others with the training set's `schema`."
        )
    if homes and at_top > homes.total():
        raise ValueError(
            f"Most images of {folder!r} lie at its top, but some are in {listing(list(homes), 3)}. Put each into its "
            "class's folder, or move those folders away."
        )
    if len(homes) == 1:
        inner = os.path.join(folder, next(iter(homes)))
        warn(f"All images get one class. If {inner!r} holds the classes' folders, convert that.")
    with os.scandir(folder) as entries:
        folders = {entry.name for entry in entries if entry.is_dir() and not is_clutter(entry.name)}
    empty = folders - {path.partition(os.sep)[0] for path in paths}
    return sorted(set(map(_as_text, {*homes, *empty}))) if homes else []


def folder_input(folder: str, random: np.random.Generator | None) -> Input:
    """It is shuffled by `random` as a list of names, which needs no temporary file."""
    if not os.path.isdir(folder):
        raise ValueError(f"Images must be in one local folder, and {folder!r} is none.")
    paths = [os.path.relpath(path, folder) for path in _files_in(folder)]
    classes = _classes_in(folder, paths)
    known = set(classes)
    if random is not None:
        random.shuffle(paths)
    encoder, left_out, filled = Encoder(), list[tuple[str, str]](), set[str]()
    judge = ImageFeature("image", Image(1, dtype="float32"))  # Floats have room for any depth.

    def read(path: str) -> bytes | str:
        if classes and not (os.sep in path and _as_text(path.partition(os.sep)[0]) in known):
            return "it is in no class's folder"
        return _image_or_fault(folder, path, judge)

    def records() -> Iterator[dict[str, Any]]:
        step = _FILES_PER_CORE * threads.cores()
        for part in (paths[first : first + step] for first in range(0, len(paths), step)):
            for path, image in zip(part, threads.in_parallel(read, part, threads.cores()), strict=True):
                if isinstance(image, str):
                    left_out.append((_as_text(path), image))
                    continue
                filled.add(label := _as_text(path.partition(os.sep)[0]) if classes else "")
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

    return Input([], encoder.encode(records()), None, schema, left_out, len(paths))


def _files_in(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Sorted. It follows links, but not round in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    for name in sorted(name for name in os.listdir(folder) if not is_clutter(name)):
        path = os.path.join(folder, name)
        yield from _files_in(path, above | {real}) if os.path.isdir(path) else [path]


def _as_text(name: str) -> str:
    """macOS stores an accent apart from its letter, so that the name would not equal the one that is typed."""
    return unicodedata.normalize("NFC", text_of(os.fsencode(name)))


def _image_or_fault(folder: str, name: str, judge: ImageFeature) -> bytes | str:
    path, no_image = pathlib.Path(folder, name), f"it is not a {FORMATS} image"
    try:
        if not path.is_file():
            return "it is a broken link, a pipe or a device"
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not (image_format(head) or head.startswith(b"BM")):
                return no_image if head else "it is empty"
            if path.stat().st_size > MAX_RECORD_BYTES - 2**16:
                return f"it is too large for a record, whose limit is {MAX_RECORD_BYTES:,} bytes"
            image = head + file.read()
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    fault = judge.fault_in(image)
    return fault.replace(f"feature {judge.name!r}", "it") if fault else image
