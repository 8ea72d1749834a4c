"""Runs that were stopped under release 0.2.0, whose splits followed the names of files.

`fixtures/sides-v1` is what `python -m tests.support.released_sides DIRECTORY` writes with that release's package.
"""

import json
import pathlib
import sys
import tempfile

import tensorflow as tf

from keras_dsops import Split, mix, parsed_tfrecords
from keras_dsops.callbacks import Resume
from tests.support.datasets import ids
from tests.support.models import Regressor, Seen, compiled
from tests.support.records import Example, example, numbered_row, write_shards

SPLITS = {"fraction": 0.3, "fold": Split(fold=(1, 3)), "float groups": Split(0.4, by="user")}


def write_files(directory):
    def record(number):
        message = Example.FromString(example(numbered_row(number) | {"user": float(number % 23)}))
        return message.SerializeToString(deterministic=True)

    return write_shards(directory, [50, 31], make=record)


def open_case(files, case, **keywords):
    """The training and the validation data."""
    if case == "mix":
        parts = zip(*(open_case(files, each) for each in ("fraction", "float groups")), strict=True)
        return [mix(datasets, [2, 1]) for datasets in parts]
    options = {"inputs": {"id": "id", "x": "x"}, "label": "y", "batch_size": 4, "seed": 1, "subset": "both"}
    return parsed_tfrecords(files, validation_split=SPLITS[case], **options | keywords)


def fit(files, directory, epochs, prepare=lambda dataset: dataset):
    """The ids that the model saw, in training and validation."""
    training, validation = (
        open_case(files, "fraction", subset=subset, shuffle=True) for subset in ("training", "validation")
    )
    model, given = compiled(Regressor((seen := Seen()).note)), prepare(training)
    model({"id": tf.zeros([0], tf.int64), "x": tf.zeros([0, 2])})
    callbacks = [Resume(directory, training)]
    model.fit(given, epochs=epochs, validation_data=validation, callbacks=callbacks, verbose=0, shuffle=False)
    return seen.take()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        files, out, runs = write_files(pathlib.Path(name, "data")), pathlib.Path(sys.argv[1]), {}
        for case in (*SPLITS, "mix"):
            training, validation = open_case(files, case)
            training.set_position(position := training.get_position() | {"epoch": 2, "step": 3})
            runs[case] = {"position": position, "left": ids(training), "validation": ids(validation)}
        fit(files, out, 1)
        fit(files, pathlib.Path(name, "run"), 1)
        runs["second epoch of fit"] = fit(files, pathlib.Path(name, "run"), 2)
    lines = (f"{json.dumps(case)}: {json.dumps(run)}" for case, run in runs.items())
    (out / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
