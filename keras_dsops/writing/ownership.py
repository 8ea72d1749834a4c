"""Which existing files a write may replace: TFRecord shards of its name, and their schema. Never anything else."""

import itertools
import os
import re
from collections.abc import Sequence

from keras_dsops import storage
from keras_dsops.catalog.evidence import schema_path
from keras_dsops.catalog.indexing import for_each_file
from keras_dsops.messages import listing
from keras_dsops.records import checksums, framing, naming
from keras_dsops.records.shard_names import RECORD_SUFFIX, set_name
from keras_dsops.schema.schema import Schema


def shards_to_replace(target: str, overwrite: bool) -> list[str]:
    if (old := _existing_shards(target)) and not overwrite:
        raise FileExistsError(f"Records exist in {listing(old, 1)}. Pass `overwrite=True` to replace them.")
    return old


@storage.listing_once()
def _existing_shards(target: str) -> list[str]:
    """A target with a suffix, such as `a.tfrecord`, claims only the shards with that suffix."""
    stem = RECORD_SUFFIX.sub("", name := storage.name_of(target))
    shards = naming.numbered_shards(storage.parent(target), stem)
    named = [storage.sibling(target, shard[0]) for shard in shards if shard[0].endswith(name[len(stem) :])]
    candidates = [target, *filter(_is_named_as_records, named)]
    return list(itertools.compress(candidates, for_each_file(_holds_records, candidates)))


@storage.listing_once()
def check_names_are_free(names: Sequence[str], old: Sequence[str]) -> None:
    storage.look_up(names)
    for name in sorted(set(names) - set(old)):
        if is_taken(name):
            raise FileExistsError(
                f"{name!r} already exists and is not a TFRecord file that this write may replace. "
                "Move it away, or write to another name."
            )


def needs_schema_file(schema_file: str, schema: Schema, old: Sequence[str]) -> bool:
    """False if that file holds this schema already. An error if it cannot be replaced."""
    if not is_taken(schema_file):
        return True
    try:
        if Schema.load(schema_file) == schema:
            return False
    except (ValueError, IsADirectoryError, FileNotFoundError) as error:
        raise FileExistsError(
            f"The schema belongs in {schema_file!r}, which already exists and is not a schema that this package can "
            "read. Move it away, or write to another name."
        ) from error
    directory, replaced = storage.parent(schema_file), set(old)
    for path in (storage.join(directory, name) for name in storage.names_in(directory)):
        shares_it = path not in replaced and schema_path(path) == schema_file
        if shares_it and _is_named_as_records(path) and _holds_records(path):
            raise FileExistsError(f"{path!r} has other features but would share {schema_file!r}. Use another name.")
    return True


def is_taken(path: str) -> bool:
    """Even by a link that points nowhere."""
    return os.path.lexists(path) if storage.is_local(path) else storage.exists(path)


def _is_named_as_records(path: str) -> bool:
    """Not so `a-00000-of-00002.tfrecord.bak`, which is somebody's copy."""
    name = storage.name_of(path)
    return re.fullmatch(r"(-\d+-of-\d+)?", RECORD_SUFFIX.sub("", name)[len(set_name(name)) :]) is not None


def _holds_records(path: str) -> bool:
    """Whether it starts with a record's header, or is empty, as a shard with no records is."""
    if not storage.is_file(path):
        return False
    head = framing.first_header(path)
    return head is not None and (checksums.is_header(head) or not head)
