"""The files in a directory and below it."""

import os
from collections.abc import Callable, Iterator

from keras_dsops import storage

MAX_LEVELS = 32


def files_under(root: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Sorted. It follows links, and passes over each file or directory whose name is not wanted."""
    first_path_to: dict[str, str] = {}
    is_local = storage.is_local(root)

    def walk(directory: str, level: int) -> Iterator[str]:
        if level > MAX_LEVELS:
            raise ValueError(
                f"{directory!r} lies over {MAX_LEVELS} folders deep in {root!r}, which is the limit. Move its files "
                "further up, or remove it."
            )
        if is_local:
            _refuse_second_visit(directory, first_path_to)
        for name in filter(is_wanted, sorted(os.listdir(directory)) if is_local else storage.names_in(directory)):
            path = storage.join(directory, name)
            is_directory = os.path.isdir(path) if is_local else storage.is_directory(path)
            yield from walk(path, level + 1) if is_directory else [path]

    return walk(root, 0)


def _refuse_second_visit(directory: str, first_path_to: dict[str, str]) -> None:
    real, home = os.path.realpath(directory), os.path.realpath(os.path.dirname(directory))
    # Noticed at once, since a link to `/` would lead through the whole disk before it came back.
    if first_path_to and os.path.join(home, "").startswith(os.path.join(real, "")):
        raise ValueError(f"{directory!r} links to {real!r}, which holds it, so it has no end. Remove the link.")
    if (first := first_path_to.setdefault(real, directory)) != directory:
        raise ValueError(
            f"{first!r} and {directory!r} are the same folder, so its files would be converted twice. Remove the link."
        )
