"""`export`."""

import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.loader.arguments import names_in
from keras_dsops.loader.description import FilesDescription
from keras_dsops.messages import warn
from keras_dsops.ops import internals
from keras_dsops.ops.python_calls import calls_python
from keras_dsops.tfdata.arranged import one_record_a_row
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.elements import select
from keras_dsops.tfdata.record_dataset import RecordDataset, check_record_dataset
from keras_dsops.tfdata.transform import TAKE_TRAINING, Transform, is_random


def export(model: keras.Model, path: storage.Path, dataset: RecordDataset) -> None:
    """Writes a SavedModel that answers raw records as `model.predict(dataset)` would.

    Its `serving_default` takes `examples`, a vector of serialized records, which need no label. It holds the
    dataset's parsing, `inputs` and `transform`, and loads without this package. After `Pack`, each record has a row
    to itself.

    >>> export(model, "serving/1", train)
    >>> tf.saved_model.load("serving/1").signatures["serving_default"](examples=records)
    """
    files = check_record_dataset(dataset)._description.first
    inputs, function = files.selectors.inputs, files.arguments.transform
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError("`model` must be a `keras.Model` that has been built or trained.")
    if keras.backend.backend() not in ("tensorflow", "jax"):
        raise ValueError("Export needs the TensorFlow or JAX backend. Save the model as `.keras`, and load it on one.")
    transform = None if function is None else Transform(function, training=False)
    parse = _parser_of_inputs(files)

    @tf.function
    def prepare(examples: tf.Tensor) -> Any:
        x = select(inputs, parse(examples))
        return x if transform is None else transform(x)

    examples = tf.TensorSpec([None], tf.string, "examples")
    prepared = prepare.get_concrete_function(examples)
    if calls_python(prepared.graph.as_graph_def()):
        raise ValueError("`transform` calls Python (`py_function`, `numpy_function`), which a SavedModel cannot hold.")
    if is_random(prepared):
        warn(f"`transform` is random even with `training=False`, so the exported model will be too. {TAKE_TRAINING}")
    x_spec = tf.nest.map_structure(tf.type_spec_from_value, prepared.structured_outputs)

    predict = model
    if keras.backend.backend() == "jax":
        archive = keras.export.ExportArchive()  # It owns the TensorFlow copies of the weights.
        predict = archive.track_and_add_endpoint("model", model, [x_spec])
    root = tf.Module()
    root.serve = tf.function(lambda examples: predict(prepare(examples)), input_signature=[examples])
    traced = root.serve.get_concrete_function()
    root.weights, root.tables = list(traced.variables), internals.tables_used_by(traced)
    _save(root, storage.normalise(path), {"serving_default": traced})


def _parser_of_inputs(files: FilesDescription) -> Callable[[tf.Tensor], dict[str, Any]]:
    """From serialized records, which need no label, to the features that `x` is made of, with a row for each."""
    names, arranger = names_in(files.selectors.inputs, "inputs"), files.plan.arranger
    parser = Parser(files.schema.select(names))
    if arranger is None:
        return parser.function
    if parser.schema.keys().isdisjoint(arranger.limits):
        parser = Parser(files.schema.select([*names, next(iter(arranger.limits))]))

    def features(records: tf.Tensor) -> dict[str, Any]:
        with internals.tracing(own_code=True):
            return one_record_a_row(parser, arranger, parser.drawn(parser.columns(parser.parse(records))))

    return tf.function(features, autograph=False)


def _save(root: tf.Module, path: str, signatures: dict[str, Any]) -> None:
    if not storage.is_in_store(path):
        tf.saved_model.save(root, path, signatures)
        return
    with tempfile.TemporaryDirectory(prefix="keras_dsops-") as directory:
        tf.saved_model.save(root, directory, signatures)
        files = [file for file in pathlib.Path(directory).rglob("*") if file.is_file()]
        # A server takes the model to be complete once this file is there.
        for file in sorted(files, key=lambda file: file.name == "saved_model.pb"):
            destination = storage.join(path, file.relative_to(directory).as_posix())
            storage.make_directories(storage.parent(destination))
            storage.upload(str(file), destination)
