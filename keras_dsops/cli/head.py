"""`keras-dsops head`."""

import argparse
import base64
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from rich.console import Console

from keras_dsops.catalog.faults import misfits_in_run
from keras_dsops.cli.output import counted, line, table
from keras_dsops.features.headers import image_format
from keras_dsops.messages import DataError
from keras_dsops.records import framing, naming, wire

_VALUES_SHOWN = 8
_CHARACTERS_SHOWN = 60


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    records = itertools.chain.from_iterable(map(_records, naming.resolve(arguments.files)))
    return {"records": list(itertools.islice(records, arguments.records))}


def _records(path: str) -> Iterator[dict[str, Any]]:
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
                "features": {name: _values(feature) for name, feature in sorted(proto.context.feature.items())},
                "feature_lists": {name: [_values(step) for step in steps.feature] for name, steps in lists},
            }


def _values(feature: tf.train.Feature) -> list[Any]:
    kind = feature.WhichOneof("kind")
    return [_json_value(value) for value in getattr(feature, kind).value] if kind else []


def _json_value(value: bytes | float) -> Any:
    if isinstance(value, float):
        return float(str(np.float32(value))) if math.isfinite(value) else {"float": str(value)}
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def show(result: dict[str, Any], console: Console) -> None:
    for record in result["records"]:
        line(console, f"{record['path']}, record {record['record']}", "bold")
        values = record["features"] | record["feature_lists"]
        console.print(
            table(["feature", "values"], [(name, _brief(items) or "(none)") for name, items in values.items()])
        )
        line(console)


def _brief(value: Any) -> str:
    if isinstance(value, list):
        shown = [f"[{_brief(item)}]" if isinstance(item, list) else _brief(item) for item in value[:_VALUES_SHOWN]]
        return ", ".join(shown) + (f", ... ({len(value):,} in all)" if len(value) > _VALUES_SHOWN else "")
    if isinstance(value, dict) and "base64" in value:
        data = base64.b64decode(value["base64"])
        return f"<{image_format(data) or 'binary'}, {counted(len(data), 'byte')}>"
    if isinstance(value, str):
        return repr(value[:_CHARACTERS_SHOWN]) + "..." * (len(value) > _CHARACTERS_SHOWN)
    return value["float"] if isinstance(value, dict) else str(value)
