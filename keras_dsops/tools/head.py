"""`keras-dsops head`."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from rich.console import Console

from keras_dsops.catalog.faults import misfits_in_run
from keras_dsops.catalog.inference import stored_schema
from keras_dsops.messages import DataError, json_value
from keras_dsops.records import framing, naming, wire
from keras_dsops.records.extraction import OversizedError, refuse_oversized
from keras_dsops.records.feature_counts import list_title
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.schema import describe, features_of, specs_of
from keras_dsops.schema.tensor import LIST_ENCODINGS, as_written, widened
from keras_dsops.tools.output import VALUES_SHOWN, brief, joined, line, table

_MOST_JSON_VALUES = 2**22
_BYTES_A_VALUE = 8  # This much of a string takes about the memory of one number, on its way into JSON.


class _Values(NamedTuple):
    """They stay in protobuf's list or in an array, so that only those that are shown become Python objects."""

    dtype: str
    items: Any

    def _first(self, count: int) -> list[Any]:
        items = self.items[:count]
        return widened(items).tolist() if isinstance(items, np.ndarray) else items

    @property
    def json_size(self) -> int:
        return 1 + len(self.items) + (sum(map(len, self.items)) // _BYTES_A_VALUE if self.dtype == "string" else 0)

    def as_json(self) -> list[Any]:
        return [json_value(item, self.dtype) for item in self._first(len(self.items))]

    def brief(self) -> str:
        first = (each if self.dtype == "string" else json_value(each, self.dtype) for each in self._first(VALUES_SHOWN))
        return joined(list(map(brief, first)), len(self.items))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    records = itertools.chain.from_iterable(map(_records, naming.resolve(arguments.files, may_pool_splits=True)))
    return {
        "records": list(map(_as_json if arguments.json else _as_rows, itertools.islice(records, arguments.records)))
    }


def _records(path: str) -> Iterator[dict[str, Any]]:
    stored = stored_schema([path])
    specs = specs_of(stored)
    as_stored = (feature.inner if isinstance(feature.spec, ClassLabel) else feature for feature in features_of(stored))
    types = {feature.name: " ".join(describe(feature)[:2]) for feature in as_stored}
    for run in framing.scan(path, 2**16):
        if isinstance(run, framing.Damage):
            raise DataError(str(run))
        found = wire.tabulate(run)
        refuse_oversized(path, run, found)
        non_examples = dict(misfits_in_run(path, run, [], found))
        for row, (start, length) in enumerate(zip(run.starts.tolist(), run.lengths.tolist(), strict=True)):
            if row in non_examples:
                raise DataError(str(non_examples[row]))
            try:
                proto = tf.train.SequenceExample.FromString(run.data[start : start + length].data)
            except DecodeError as error:
                raise DataError(
                    f"{path!r}, record {run.first + row}: protobuf cannot show it. `keras-dsops verify` tells whether "
                    "TensorFlow can read it."
                ) from error
            lists = sorted(proto.feature_lists.feature_list.items())
            yield {
                "path": path,
                "record": run.first + row,
                "features": {n: _values(each, specs.get(n)) for n, each in sorted(proto.context.feature.items())},
                "feature_lists": {name: [_values(step) for step in steps.feature] for name, steps in lists},
                "written_as": types,
            }


def _values(feature: tf.train.Feature, written: Any = None) -> _Values:
    if not (kind := feature.WhichOneof("kind")):
        return _Values("string", [])
    dtype, values = LIST_ENCODINGS[kind], getattr(feature, kind).value
    if written is not None:
        stored = list(values) if dtype == "string" else np.fromiter(values, dtype, len(values))
        if decoded := as_written(written, dtype, np.array([len(values)]), stored):
            return _Values(decoded[0], decoded[2])
    return _Values(dtype, values)


def _as_json(record: dict[str, Any]) -> dict[str, Any]:
    features, lists = record["features"], record["feature_lists"]
    size = sum(each.json_size for each in itertools.chain(features.values(), *lists.values()))
    if size > _MOST_JSON_VALUES:
        what = f"values for JSON, where {_BYTES_A_VALUE} bytes of a string count as one"
        raise OversizedError(record["path"], record["record"], size, what, _MOST_JSON_VALUES, "Leave out `--json`.")
    return record | {
        "features": {name: values.as_json() for name, values in features.items()},
        "feature_lists": {name: [step.as_json() for step in steps] for name, steps in lists.items()},
    }


def _as_rows(record: dict[str, Any]) -> dict[str, Any]:
    rows = [(name, values.brief()) for name, values in record["features"].items()]
    for name, steps in record["feature_lists"].items():
        shown = joined([f"[{step.brief()}]" for step in steps[:VALUES_SHOWN]], len(steps))
        rows.append((list_title(name) if name in record["features"] else name, shown))
    return {key: record[key] for key in ("path", "record", "written_as")} | {"rows": rows}


def show(result: dict[str, Any], console: Console) -> None:
    for record in result["records"]:
        line(console, f"{record['path']}, record {record['record']}", "bold")
        types = record["written_as"]
        rows = [(name, *[types.get(name, "")] * bool(types), shown or "(none)") for name, shown in record["rows"]]
        console.print(table(["feature", *["written as"] * bool(types), "values"], rows))
        line(console)
