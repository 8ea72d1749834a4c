"""`keras-dsops bench`."""

import argparse
import time
from typing import Any

import tensorflow as tf
from rich.console import Console

from keras_dsops import internals
from keras_dsops.cli.output import image_format, line, table
from keras_dsops.ops import stages
from keras_dsops.ops.rows import row_count
from keras_dsops.pipeline import graph
from keras_dsops.pipeline.dataset import parts_of, passes
from keras_dsops.pipeline.factory import parsed_tfrecords
from keras_dsops.schema.features import Image

_ADVICE = {
    "read": "Try `cache=`, faster storage, uncompressed files, or a larger `Tuning(cycle_length=...)`.",
    "parse": "Try `cache=`, fewer features in `inputs`, or storing many numbers as one list.",
    "decode": "Try `cache=`, storing smaller images, or `service=`.",
}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {
        "batch_size": arguments.batch_size,
        "inputs": {n: n for n in arguments.features or ()} or None,
    }
    dataset = parsed_tfrecords(arguments.files, **options)
    sample = {
        name: values.numpy().flat[:1] for name, values in next(iter(dataset)).items() if values.dtype == tf.string
    }
    if images := {name: Image(arguments.image_size) for name, first in sample.items() if any(map(image_format, first))}:
        options["inputs"] = {name: name for name in dataset.schema}
        dataset = parsed_tfrecords(arguments.files, images, **options)
    recipe, cursor = parts_of(dataset)

    # Each later stage runs on one chunk that is already in memory, so nothing before it holds it up.
    read = passes(cursor, lambda key, start: graph.read(recipe, key, start), None)
    with internals.tracing(own_code=True):
        parse = graph.parse(recipe, tf.data.Dataset.from_tensors(next(iter(read))).repeat())
        decode = graph.batches_from_parsed(
            recipe, tf.data.Dataset.from_tensors(next(iter(parse))).repeat(), tf.constant(0, tf.int64)
        )
        stage_outputs = {"read": read.repeat(), "parse": parse, "decode": decode}
        rates = {name: _rate(output, arguments.seconds) for name, output in stage_outputs.items()}
        whole = _rate(dataset.repeat(), arguments.seconds)
    slowest = min(rates, key=rates.__getitem__)
    return {
        "records_per_second": rates | {"whole pipeline": whole},
        "slowest": slowest,
        "images": list(images),
        "advice": _ADVICE[slowest],
    }


def _rate(dataset: tf.data.Dataset, seconds: float) -> int:
    counts = iter(stages.untuned(stages.apply(dataset, row_count)))
    next(counts)
    records, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        records += int(next(counts))
    return round(records / elapsed)


def show(result: dict[str, Any], console: Console) -> None:
    rows = [
        (stage, rate, "slowest" * (stage == result["slowest"])) for stage, rate in result["records_per_second"].items()
    ]
    console.print(table(["stage", "records a second", ""], rows, ["records a second"]))
    line(console)
    line(console, f"The slowest stage is {result['slowest']}. {result['advice']}")
