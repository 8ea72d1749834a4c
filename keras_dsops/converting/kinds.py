"""Tells images, Parquet files and TFRecords apart."""

import os
from collections.abc import Sequence

from keras_dsops.converting.folders import has_images
from keras_dsops.converting.parquet import has_parquet
from keras_dsops.records.sidecars import starts_with_record

_FILES_PROBED = 1000


def kind_of(entries: Sequence[str]) -> str:
    folders = [entry for entry in entries if os.path.isdir(entry)]
    are_images = any(map(has_images, folders))
    # Among images, only the top is searched for tables and records, so that a million files are not opened for that.
    top = [os.path.join(f, name) for f in folders for name in os.listdir(f) if name.isprintable()]
    candidates = list(filter(os.path.isfile, top))[:_FILES_PROBED] if are_images else entries[:_FILES_PROBED]
    kinds = {
        "images": are_images,
        "parquet": any(map(has_parquet, candidates)),
        "tfrecords": any(map(starts_with_record, top[:_FILES_PROBED])),
    }
    if len(found := [kind for kind, is_there in kinds.items() if is_there]) > 1:
        raise ValueError(
            f"{entries[0]!r} holds {' and '.join(found)}. Say which to convert, as in `--from {found[0]}`."
        )
    if not found and entries[0].lower().endswith((".csv", ".tsv", ".jsonl", ".csv.gz")):
        raise ValueError(
            f"{entries[0]!r} is a table in text. Let pandas or DuckDB read it: "
            "`keras_dsops.write_tfrecords(DEST, pandas.read_csv(SOURCE))`."
        )
    return found[0] if found else "tfrecords"
