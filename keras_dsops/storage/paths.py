"""Local paths and URLs, as users write them."""

import os

Path = str | os.PathLike[str]


def is_local(path: str) -> bool:
    return "://" not in path


def normalise(path: Path | bytes) -> str:
    text = os.fsdecode(path)
    if not text:
        raise ValueError("A path is the empty string. Pass '.' for the current directory.")
    return os.path.expanduser(text) if is_local(text) else text


def absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else path
