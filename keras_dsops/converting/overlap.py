"""Keeps the new shards out of what they are made from."""

import os
import pathlib
from collections.abc import Sequence

from keras_dsops import storage
from keras_dsops.converting.base import Input
from keras_dsops.records.shard_names import set_path, shard_name


def refuse_overlap(entries: Sequence[str], source: Input, target: str) -> None:
    """A new file in a source's directory, or under its name or glob, would change what the source gives."""

    def real(path: str) -> str:
        return os.path.realpath(path) if storage.is_local(path) else path.rstrip("/")

    def set_names(path: str) -> set[str]:
        return {set_path(real(path)), set_path(storage.join(real(storage.parent(path)), storage.name_of(path)))}

    inside = [entry for entry in entries if real(target).startswith(storage.join(real(entry), ""))]
    future = [target, *(shard_name(target + suffix, 0, 1) for suffix in ("", ".tfrecord", ".tfrecord.gz"))]
    globs = [storage.absolute(entry) for entry in entries if not storage.exists(entry)]
    inside += [glob for glob in globs for name in future if pathlib.PurePath(name).match(glob)]
    records = [path for path in source.files if set_names(path) & set_names(target)]
    if inside or records:
        raise ValueError(f"Writing {target!r} would change the source {[*inside, *records][0]!r}. Write elsewhere.")
