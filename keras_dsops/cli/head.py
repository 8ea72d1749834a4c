"""`keras-dsops head`."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from rich.console import Console

from keras_dsops.catalog.evidence import stored_schema
from keras_dsops.catalog.faults import misfits_in_run
from keras_dsops.cli.output import brief, line, table
from keras_dsops.decode.written import as_written
from keras_dsops.features.class_label import ClassLabelFeature
from keras_dsops.features.tensor import LIST_ENCODINGS
from keras_dsops.messages import DataError, json_value
from keras_dsops.records import framing, naming, wire
from keras_dsops.schema.schema import describe, features_of


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    records = itertools.chain.from_iterable(map(_records, naming.resolve(arguments.files)))
    return {"records": list(itertools.islice(records, arguments.records))}


def _records(path: str) -> Iterator[dict[str, Any]]:
    stored = stored_schema([path])
    as_stored = (
        feature.stored if isinstance(feature, ClassLabelFeature) else feature for feature in features_of(stored)
    )
    types = {feature.name: " ".join(describe(feature)[:2]) for feature in as_stored}
    for run in framing.scan(path, 2**16):
        if isinstance(run, framing.Damage):
            raise DataError(str(run))
        non_examples = dict(misfits_in_run(path, run, [], wire.tabulate(run)))
        for row, payload in enumerate(run.payloads()):
            if row in non_examples:
                raise DataError(str(non_examples[row]))
            try:
                proto = tf.train.SequenceExample.FromString(payload)
            except DecodeError as error:
                raise DataError(
                    f"{path!r}, record {run.first + row}: protobuf cannot show it. `keras-dsops verify` tells whether "
                    "TensorFlow can read it."
                ) from error
            lists = sorted(proto.feature_lists.feature_list.items())
            yield {
                "path": path,
                "record": run.first + row,
                "features": {n: _values(each, stored.get(n)) for n, each in sorted(proto.context.feature.items())},
                "feature_lists": {name: [_values(step) for step in steps.feature] for name, steps in lists},
                "written_as": types,
            }


def _values(feature: tf.train.Feature, written: Any = None) -> list[Any]:
    if not (kind := feature.WhichOneof("kind")):
        return []
    dtype, values = LIST_ENCODINGS[kind].name, list(getattr(feature, kind).value)
    if decoded := as_written(
        written, dtype, np.array([len(values)]), values if dtype == "string" else np.array(values, dtype)
    ):
        dtype, values = decoded[0], decoded[2].tolist()
    return [json_value(value, dtype) for value in values]


def show(result: dict[str, Any], console: Console) -> None:
    for record in result["records"]:
        line(console, f"{record['path']}, record {record['record']}", "bold")
        values, types = record["features"] | record["feature_lists"], record["written_as"]
        rows = [
            (name, *[types.get(name, "")] * bool(types), brief(items) or "(none)") for name, items in values.items()
        ]
        console.print(table(["feature", *["written as"] * bool(types), "values"], rows))
        line(console)
