"""Keeps the new shards out of what they are made from."""

import os
import pathlib
from collections.abc import Sequence

from keras_dsops import storage
from keras_dsops.converting.base import Input
from keras_dsops.records import naming


def refuse_overlap(entries: Sequence[str], source: Input, target: str) -> None:
    """A new file in a source's directory, or under its name or glob, would change what the source gives."""

    def real(path: str) -> str:
        return os.path.realpath(path) if storage.is_local(path) else path.rstrip("/")

    def set_names(path: str) -> set[str]:
        return {
            naming.set_name(real(path)),
            naming.set_name(os.path.join(real(storage.parent(path)), os.path.basename(path))),
        }

    inside = [entry for entry in entries if real(target).startswith(real(entry) + "/")]
    future = [target, *(naming.shard_name(target + suffix, 0, 1) for suffix in ("", ".tfrecord", ".tfrecord.gz"))]
    globs = [storage.absolute(entry) for entry in entries if not storage.exists(entry)]
    inside += [glob for glob in globs for name in future if pathlib.PurePath(name).match(glob)]
    records = [path for path in source.files if set_names(path) & set_names(target)]
    if inside or records:
        raise ValueError(f"Writing {target!r} would change the source {[*inside, *records][0]!r}. Write elsewhere.")
