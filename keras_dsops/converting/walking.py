"""The files in a directory and below it."""

import os
from collections.abc import Callable, Iterator

from keras_dsops import storage


def files_under(root: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Sorted. It follows links, and passes over each file or directory whose name is not wanted."""
    first_path_to: dict[str, str] = {}

    def walk(directory: str, level: int) -> Iterator[str]:
        storage.check_depth(directory, level)
        if storage.is_local(directory):
            _refuse_second_visit(directory, first_path_to)
        for name in filter(is_wanted, storage.names_in(directory)):
            path = storage.join(directory, name)
            yield from walk(path, level + 1) if storage.is_directory(path) else [path]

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
