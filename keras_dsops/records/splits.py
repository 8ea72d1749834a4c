"""Tells the splits of a data set apart, by the names of their directories and files."""

import os
import re
from collections.abc import Sequence

from keras_dsops import storage
from keras_dsops.records import naming

_TRAINING, _HELD_OUT = "train|training|trainval", "val|valid|validation|dev|eval|evaluation|test|testing|holdout"
_WORDS = f"{_TRAINING}|{_HELD_OUT}|unsupervised"
_SPLIT_IN_NAME = re.compile(rf"(?:^|[-_.])({_WORDS})\d*(?=$|[-_.])", re.IGNORECASE)
_MOST_LEVELS = 4


def is_split_name(name: str) -> bool:
    return bool(re.fullmatch(rf"(split-|seg_)?({_WORDS})(_?set|\d*)", name, re.IGNORECASE))


def is_training_split(name: str) -> bool:
    return _has_word(name, _TRAINING)


def is_held_out(name: str) -> bool:
    return _has_word(name, _HELD_OUT)


def _has_word(name: str, words: str) -> bool:
    return not set(words.split("|")).isdisjoint(re.findall("[a-z]+", name.lower()))


def is_from_tfds(directory: str) -> bool:
    try:
        return storage.is_file(storage.join(directory, "dataset_info.json"))
    except PermissionError:  # A store says this of a missing object, to those who may not list.
        return False


def pooled_splits(entries: Sequence[str], files: Sequence[str]) -> str | None:
    """Says so if one directory was named, and its files are for training and for testing."""
    if len(entries) > 1 or not storage.is_directory(directory := storage.absolute(storage.normalise(entries[0]))):
        return None
    names = [path.removeprefix(directory).lstrip("/") for path in files]
    training = next((name for name in names if is_training_split(name) and not is_held_out(name)), None)
    held_out = next((name for name in names if is_held_out(name) and not is_training_split(name)), None)
    return training and held_out and f"{entries[0]!r} holds several splits, such as {training!r} and {held_out!r}."


def splits_in(directory: str, level: int = 0) -> dict[str, tuple[str | list[str], list[str]]]:
    """For each split: what names it in a call, and its files. The name of a directory's only set of files is ""."""
    paths = [storage.join(directory, name) for name in storage.names_in(directory)]
    storage.look_up(paths)
    inner = list(filter(storage.is_directory, paths))
    found = _by_name(directory, [path for path in paths if path not in inner and not naming.is_sidecar(path)])
    for path in inner if level < _MOST_LEVELS else ():
        own = os.path.basename(path)
        if not own.startswith((".", "_")) and not own.endswith(naming.UNFINISHED_SUFFIX):
            for name, split in splits_in(path, level + 1).items():
                found[f"{own}/{name}" if name or own in found else own] = split
    return found


def _by_name(directory: str, files: list[str]) -> dict[str, tuple[str | list[str], list[str]]]:
    is_tfds = is_from_tfds(directory)
    groups: dict[str, list[str]] = {}
    for path in files:
        name = os.path.basename(naming.set_name(path))
        words = _SPLIT_IN_NAME.findall(name)
        groups.setdefault(name.partition("-")[2] if is_tfds else words[-1] if words else "", []).append(path)
    if len(groups) < 2:
        return {"": (directory, files)} if files else {}
    return {name: (_shortest_name(own, files), own) for name, own in groups.items()}


def _shortest_name(own: list[str], every: list[str]) -> str | list[str]:
    start = naming.set_name(own[0])
    is_exact = own == [path for path in every if path.startswith(start)] and not re.search(
        r"[*?[]", os.path.basename(start)
    )
    return own[0] if len(own) == 1 else f"{start}*" if is_exact else own
