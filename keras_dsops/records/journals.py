"""The journal that a writer keeps while it swaps shards. Until it is gone, readers may not trust the directory."""

import json
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_dsops import storage
from keras_dsops.records.shard_names import SIDECAR_DIRECTORY, describe_gaps
from keras_dsops.storage.text import parse_json

VERSION = 1
UNFINISHED_SUFFIX = ".unfinished-write"
JOURNAL_NAME = ".journal.json"

_MOST_LISTINGS = 4


class Journal(NamedTuple):
    """Names are relative to the shards' directory, with slashes. Each file that arrives has its fingerprint."""

    leaving: list[str]
    arriving: dict[str, list[int] | None]


def save(directory: str, journal: Journal) -> None:
    with storage.replacing(storage.join(directory, JOURNAL_NAME), durable=True) as file:
        file.write(json.dumps({"version": VERSION, **journal._asdict()}).encode())


def load(directory: str) -> Journal | None:
    """`None` if no swap is under way or undone there."""
    try:
        data = storage.read_file(path := storage.join(directory, JOURNAL_NAME))
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        stored = parse_json(data)
        if stored["version"] == VERSION:
            arriving = {_checked(name): fingerprint for name, fingerprint in stored["arriving"].items()}
            return Journal(list(map(_checked, stored["leaving"])), arriving)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{path!r} is damaged, so the write that left it cannot be undone. The earlier files are in '.old' beside "
            f"it. Move them back, and delete {directory!r}."
        ) from None
    raise ValueError(f"{path!r} is from a newer version. Upgrade keras_dsops.")


def _checked(name: str) -> str:
    name = name.replace(f"{SIDECAR_DIRECTORY}\\", f"{SIDECAR_DIRECTORY}/")  # As written on Windows by release 0.2.0.
    if not re.fullmatch(rf"({SIDECAR_DIRECTORY}/)?(?!\.\.?$)[^/]+", name):
        raise ValueError(name)
    return name


def refuse_unfinished(paths: Iterable[str], is_wanted: Callable[[str], bool] = lambda name: True) -> bool:
    """Raises if one of the paths is a writer's directory of work, whose swap moves a file whose name `is_wanted`.

    Returns whether there is any directory of work among them.
    """
    directories = [path for path in paths if path.endswith(UNFINISHED_SUFFIX)]
    for directory in directories:
        storage.forget()  # If the swap has just ended, what was listed during it is out of date.
        if (journal := load(directory)) and any(map(is_wanted, [*journal.leaving, *journal.arriving])):
            raise FileNotFoundError(
                f"{directory!r} shows that `write_tfrecords` is at work on these shards, or was interrupted. Wait for "
                "it, or call it again with the same path, which first puts the earlier shards back."
            )
    return bool(directories)


def settled(look: Callable[[], list[str]], is_wanted: Callable[[str], bool] = lambda name: True) -> list[str]:
    """The paths that `look` lists, at a moment when no wanted shard is being swapped.

    A swap may end between a listing and the look for its journal, or during a long listing, which then has gaps. In
    both cases the next listing differs.
    """
    earlier = None
    for _ in range(_MOST_LISTINGS):
        paths = look()
        is_in_doubt = refuse_unfinished(paths, is_wanted) or describe_gaps(paths)
        if not is_in_doubt or paths == earlier:
            break
        earlier = paths
    return paths
