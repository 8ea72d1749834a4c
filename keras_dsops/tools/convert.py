"""`keras-dsops convert`.

MERGED: Tells images, Parquet files and TFRecords apart.
"""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.filesize import decimal

from keras_dsops import storage
from keras_dsops.catalog.inference import stored_schema
from keras_dsops.messages import DataError, counted, listing
from keras_dsops.records import naming
from keras_dsops.records.directories import describe_pooling
from keras_dsops.records.shard_names import starts_with_record
from keras_dsops.tools.converting.folders import folder_input, has_images
from keras_dsops.tools.converting.parquet import has_parquet, parquet_input
from keras_dsops.tools.converting.sources import records_within_limit, refuse_overlap, tfrecord_input
from keras_dsops.tools.inspect import inspect
from keras_dsops.tools.output import line, show_call
from keras_dsops.tools.suggesting.labels import UnknownLabelError
from keras_dsops.writing.destination import Destination, target_of
from keras_dsops.writing.frames import shuffled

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


_FAULTS_SHOWN = 10


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    entries, random = list(map(storage.normalise, arguments.source)), np.random.default_rng(arguments.seed or 0)
    kind = arguments.kind or kind_of(entries)
    shuffle = kind == "images" if arguments.shuffle is None else arguments.shuffle
    for is_idle, problem in (
        (arguments.classes is not None and kind != "images", "`--classes` or `--no-classes` is only for images"),
        (arguments.float_dtype and kind != "parquet", "`--float-dtype` is only for Parquet"),
        (arguments.seed is not None and not shuffle, "`--seed` needs `--shuffle`"),
    ):
        if is_idle:
            raise ValueError(f"{problem}. Leave it out.")
    if kind == "images":
        if len(entries) > 1:
            raise ValueError("Images are converted from one folder, which holds a folder for each class. Name that.")
        source = folder_input(entries[0], random if shuffle else None, arguments.classes)
    elif kind == "parquet":
        source = parquet_input(entries, arguments.float_dtype)
    else:
        source = tfrecord_input(entries, arguments.skip)
    is_directory = len(entries) == 1 and storage.is_directory(entries[0])
    if is_directory and (pooled := describe_pooling(entries[0], source.files)):
        raise ValueError(f"{pooled} Convert each by itself, or to join them, name them both.")
    refuse_overlap(entries, source, target_of(arguments.dest))
    limits = (arguments.num_shards, arguments.records_per_shard, arguments.shard_bytes)
    destination = Destination(arguments.dest, *limits, arguments.compression, arguments.overwrite)
    records = records_within_limit(source, arguments.skip)
    if shuffle and kind != "images":
        records = shuffled(records, random, destination.target)
    paths = destination.write(records, source.length, source.schema, source.estimate)
    written = _inspected([arguments.dest] if _names_only(arguments.dest, paths) else paths, arguments.label)
    return {
        **{key: written[key] for key in ("files", "records", "call", "notes")},
        "classes": getattr(stored_schema(paths).get("label"), "names", None),
        "left_out": [{"path": path, "cause": cause} for path, cause in sorted(source.left_out)],
    }


def _inspected(entries: list[str], label: str | None) -> dict[str, Any]:
    """The label shapes only the printed call, so a wrong one must not make finished work look failed."""
    try:
        return inspect(entries, label, as_one_set=True)
    except UnknownLabelError as error:
        advice = "The records do not depend on it. For the call, run `keras-dsops inspect` on them with `--label NAME`."
        return inspect(entries, as_one_set=True) | {"call": None, "notes": [str(error), advice]}


def _names_only(dest: str, paths: list[str]) -> bool:
    try:
        return naming.resolve(dest) == paths
    except (FileNotFoundError, DataError):  # Other files make the name ambiguous.
        return False


def show(result: dict[str, Any], console: Console) -> None:
    files, left_out = result["files"], result["left_out"]
    for each in left_out[:_FAULTS_SHOWN]:
        line(console, f"Left out {each['path']}: {each['cause']}.", "yellow")
    if len(left_out) > _FAULTS_SHOWN:
        line(console, f"Left out {len(left_out) - _FAULTS_SHOWN:,} more, which `--json` lists.", "yellow")
    size = decimal(sum(file["bytes"] for file in files))
    names = files[0]["path"] + f" and {len(files) - 1:,} more" * (len(files) > 1)
    line(console, f"Wrote {counted(result['records'], 'record')}, {size}, to {names}.", "bold")
    if result["classes"]:
        line(console, f"The classes are {listing(result['classes'])}.")
    show_call(console, result["call"], result["notes"], "train")
