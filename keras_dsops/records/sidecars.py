"""Tells shards from the files that tools leave beside them."""

import re

from keras_dsops import storage
from keras_dsops.records import checksums, framing
from keras_dsops.records.shard_names import RECORD_SUFFIX, SHARD

SIDECAR_DIRECTORY = "_keras_dsops"

_SIDECAR_NAME = re.compile(
    r"(.*\.(jsonl?|crc|pb|pbtxt|txt|md|csv|tsv|ya?ml|xml|html|idx|index|tfindex|md5|sha\d*|lock|log|ini|db|py|ipynb)"
    r"|.*:Zone\.Identifier|.*_\$folder\$|readme|license|icon\r)",
    re.IGNORECASE | re.DOTALL,
)


def is_sidecar(path: str) -> bool:
    """Goes by name, so that a damaged shard is never taken for one."""
    name = storage.name_of(path)
    if name.startswith(".") or storage.name_of(storage.parent(path)) == SIDECAR_DIRECTORY:
        return True
    shard = SHARD.fullmatch(name)
    if name.startswith("_") and not (shard or RECORD_SUFFIX.search(name)):
        return True
    if not _SIDECAR_NAME.fullmatch(name) or (shard and shard["suffix"] == ".pb"):
        return False
    head = storage.read_file(path, size=checksums.HEADER_BYTES)
    return not (checksums.is_header(head) or head.startswith(b"\x1f\x8b"))


def is_hidden_directory(name: str) -> bool:
    """Such as `.git` or a job's `_temporary`. `_day=3` is a partition."""
    return name.startswith(".") or name in storage.SYSTEM_DIRECTORIES or (name.startswith("_") and "=" not in name)


def starts_with_record(path: str) -> bool:
    return storage.is_file(path) and checksums.is_header(framing.first_header(path) or b"")
