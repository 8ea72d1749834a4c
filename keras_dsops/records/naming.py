"""Turns the `files` argument into a list of shards."""

import collections
import os
import re
import stat
from collections.abc import Iterable, Mapping

import tensorflow as tf

from keras_dsops import storage
from keras_dsops.messages import listing, suggest, warn
from keras_dsops.records import checksums, framing

Files = storage.Path | Iterable[storage.Path]

SIDECAR_DIRECTORY = "_keras_dsops"
UNFINISHED_SUFFIX = ".unfinished-write"
RECORD_SUFFIX = re.compile(r"\.tfr(ec(ords?)?)?(\.(gz|zlib|zz|z))?$|\.records?$|\.gz$", re.IGNORECASE)

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<total>\d+)(?P<suffix>\D[^/]*|)")
_AT_COUNT = re.compile(r"(?P<stem>.*)@(?P<total>\d+|\*)(?P<suffix>\.[^/]*|)")
_SHARDS_PROBED = 3
_SIDECAR_NAME = re.compile(
    r"(.*\.(jsonl?|crc|pb|pbtxt|txt|md|csv|tsv|ya?ml|xml|html|idx|index|tfindex|md5|sha\d*|lock|log|ini|db|py|ipynb)"
    r"|.*:Zone\.Identifier|.*_\$folder\$|readme|license|icon\r)",
    re.IGNORECASE | re.DOTALL,
)


@storage.listing_once()
def resolve(files: Files) -> list[str]:
    """Absolute paths, each once: in the order given, and sorted within a directory or pattern."""
    entries = _listed(files)
    storage.look_up(entries)
    paths = [path for entry in entries for path in _expand(entry)]
    if not paths:
        raise ValueError("`files` is an empty list. Name at least one file, directory or glob.")
    names = collections.defaultdict(list)
    for path in paths:
        names[os.path.realpath(path) if storage.is_local(path) else path].append(path)
    for same in names.values():
        if not storage.is_local(same[0]) and len(set(map(storage.for_driver, same))) > 1:
            raise ValueError(
                f"`files` has URLs that differ from {same[0]!r} only in their query or login, which are kept secret. "
                "If they are different files, end each with a name of its own, such as `#1` and `#2`."
            )
    if repeated := [same[-1] for same in names.values() if len(same) > 1]:
        warn(f"`files` names {listing(repeated)} more than once. Each file is read once an epoch.")
    return [same[0] for same in names.values()]


def _listed(files: Files) -> list[str]:
    expected = "`files` must be a path, a directory, a glob or a list of these"
    if isinstance(files, Mapping):
        raise TypeError(
            f"{expected}, not a dict. To read each record once an epoch, pass a list of the paths. To draw batches by "
            "weight, call `parsed_tfrecords` for each path, and then `keras_dsops.mix(datasets, weights)`."
        )
    is_several = isinstance(files, Iterable) and not isinstance(files, str | bytes | os.PathLike | tf.data.Dataset)
    entries = []
    for entry in files if is_several else [files]:  # type: ignore[union-attr]
        if not isinstance(entry, str | bytes | os.PathLike):
            shown = f"a {type(entry).__name__}" if isinstance(entry, Iterable) else repr(entry)  # URLs may be secret.
            raise TypeError(f"{expected}. Received: {shown}{' in a list' * is_several}")
        entries.append(storage.normalise(entry))
    # The order of a set differs from one process to the next.
    return sorted(entries) if isinstance(files, set | frozenset) else entries


def shard_name(path: str, number: int, total: int) -> str:
    stem = RECORD_SUFFIX.sub("", path)
    return f"{stem}-{number:05d}-of-{total:05d}{path[len(stem) :]}"


def set_name(path: str) -> str:
    """What the shards of one set have in common: the path less shard number and suffix."""
    shard = _SHARD.fullmatch(path)
    return RECORD_SUFFIX.sub("", shard["stem"] if shard else path)


def numbered_shards(stem: str) -> list[str]:
    """The files named `<stem>-00000-of-00004`, with any suffix."""
    directory, name = storage.parent(stem), os.path.basename(stem)
    matches = (_SHARD.fullmatch(entry) for entry in storage.names_in(directory or "."))
    found = [storage.join(directory, match[0]) for match in matches if match and match["stem"] == name]
    return [path for path in found if not is_sidecar(path)]


def _expand(entry: str) -> list[str]:
    if storage.is_directory(entry):
        found = _shards_among([storage.join(entry, name) for name in storage.names_in(entry)], entry)
    elif storage.exists(entry):
        found = [entry]
    elif found := _whole_set(entry):
        pass
    else:
        found = _shards_among(storage.glob(entry), entry)
    for path in filter(storage.is_local, found):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{path!r} is a pipe or a device. Save the records to a file first.")
    return [storage.absolute(path) for path in found]


def _whole_set(entry: str) -> list[str]:
    """The shards of `name@N`, or of a name given to `write_tfrecords`. All must be there."""
    counted = _AT_COUNT.fullmatch(entry)
    total = int(counted["total"]) if counted and counted["total"] != "*" else None
    if counted:
        spellings = [(counted["stem"], counted["suffix"]), *_spellings(counted["stem"] + counted["suffix"])]
    else:
        spellings = [(RECORD_SUFFIX.sub("", entry), ""), *_spellings(entry)]
    sets = []
    for stem, suffix in dict.fromkeys(spellings):
        shards = filter(None, map(_SHARD.fullmatch, numbered_shards(stem)))
        sets.append([shard for shard in shards if total in (None, int(shard["total"])) and shard[0].endswith(suffix)])
    # If there are only files of other formats, reading them gives the error that says what they are.
    candidates = [*filter(None, map(_of_record_formats, sets))] or [[shard[0] for shard in sets[0]]]
    for found in candidates:
        if not _describe_gaps(found):
            return found
    raise FileNotFoundError(f"{entry!r} is not one whole set of shards: {_describe_gaps(candidates[0])}")


def _spellings(name: str) -> list[tuple[str, str]]:
    """What may stand before and after a shard's number: in `a.tfrecord.gz`, it follows `a`, `.tfrecord` or `.gz`."""
    first = len(RECORD_SUFFIX.sub("", name))
    cuts = [position for position in range(first, len(name)) if name[position] == "."]
    return [(name[:cut], name[cut:]) for cut in (*cuts, len(name))]


def _of_record_formats(shards: list[re.Match[str]]) -> list[str]:
    """Leaves out a set such as `-of-00002.parquet`. A suffix is judged as a whole, so a damaged shard stays."""
    by_suffix = collections.defaultdict(list)
    for shard in shards:
        by_suffix[shard["suffix"]].append(shard[0])
    suffixes = {
        suffix
        for suffix, files in by_suffix.items()
        if not suffix or RECORD_SUFFIX.fullmatch(suffix) or any(map(starts_with_record, files[:_SHARDS_PROBED]))
    }
    return [shard[0] for shard in shards if shard["suffix"] in suffixes]


def starts_with_record(path: str) -> bool:
    return storage.is_file(path) and checksums.is_header(framing.first_header(path) or b"")


def _shards_among(candidates: list[str], entry: str) -> list[str]:
    storage.look_up(candidates)
    directories = [path for path in candidates if storage.is_directory(path)]
    shards = [path for path in candidates if path not in directories and not is_sidecar(path)]
    if not shards:
        inner = [path for path in directories if not os.path.basename(path).startswith(("_", "."))]
        advice = f" Name a directory in it, such as {inner[-1]!r}, or all of them with a glob of **." if inner else ""
        raise FileNotFoundError(f"No TFRecord files match {entry!r}. {_describe_nearby(entry)}{advice}")
    unread = [
        path
        for path in directories
        if not os.path.basename(path).startswith(("_", ".")) and "**" not in entry and storage.names_in(path)
    ]
    if gaps := _describe_gaps(shards):
        _refuse_unfinished(shards)
    if unread:
        warn(f"{entry!r} also holds directories, which are not read: {listing(unread)}. A glob with ** reads them.")
    if gaps:
        warn(f"{entry!r} is not one whole set of shards: {gaps}")
    return shards


def _refuse_unfinished(shards: list[str]) -> None:
    """A write moves its shards one by one, which in a bucket can take minutes."""
    for directory in dict.fromkeys(map(storage.parent, shards)):
        for name in storage.names_in(directory or "."):
            target = storage.join(directory, name.removesuffix(UNFINISHED_SUFFIX))
            if name.endswith(UNFINISHED_SUFFIX) and _describe_gaps(
                [s for s in shards if set_name(s) == set_name(target)]
            ):
                raise FileNotFoundError(
                    f"The shards of {target!r} are incomplete, and {name!r} shows that `write_tfrecords` is at work "
                    "there or was interrupted. Wait for it, or call it again with the same path."
                )


def is_sidecar(path: str) -> bool:
    """Goes by name, so that a damaged shard is never taken for one."""
    directory, name = os.path.split(path)
    if name.startswith(".") or os.path.basename(directory) == SIDECAR_DIRECTORY:
        return True
    shard = _SHARD.fullmatch(name)
    if name.startswith("_") and not (shard or RECORD_SUFFIX.search(name)):
        return True
    if not _SIDECAR_NAME.fullmatch(name) or (shard and shard["suffix"] == ".pb"):
        return False
    head = storage.read_file(path, size=checksums.HEADER_BYTES)
    return not (checksums.is_header(head) or head.startswith(b"\x1f\x8b"))


def _describe_gaps(paths: list[str]) -> str:
    sets = collections.defaultdict(list)
    for shard in filter(None, map(_SHARD.fullmatch, paths)):
        sets[shard["stem"], shard["total"]].append(shard)
    problems = []
    for (stem, total), shards in sets.items():
        numbers = {int(shard["number"]) for shard in shards}
        first = 1 if int(total) in numbers else 0
        if len(numbers) < int(total):
            # The first few missing numbers lie within this range, however large the total.
            nearby = range(first, first + min(int(total), len(numbers) + 3))
            names = [f"{stem}-{n:0{len(shards[0]['number'])}d}-of-{total}" for n in nearby if n not in numbers]
            problems.append(f"{int(total) - len(numbers)} of {int(total)} are missing, such as {listing(names[:3])}.")
        elif len(shards) > len(numbers):
            problems.append(f"{stem!r} has several files with the same shard number, which may be copies.")
    totals = collections.Counter(stem for stem, _ in sets)
    problems += [f"{stem!r} has shards of {count} different totals." for stem, count in totals.items() if count > 1]
    return " ".join(problems)


def _describe_nearby(entry: str) -> str:
    directory, name = storage.absolute(entry), ""
    while not storage.is_directory(directory) and directory != storage.parent(directory):
        directory, name = storage.parent(directory), os.path.basename(directory)
    return f"Looked in {directory!r}. {suggest(name, storage.names_in(directory))}"
