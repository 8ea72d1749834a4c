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
from keras_dsops.ops import internals
from keras_dsops.ops.python_calls import calls_python
from keras_dsops.tfdata import keras_checks
from keras_dsops.tfdata.arranged import one_record_a_row
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.decoding.shaping import pad_value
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
    keras_checks.check_served(model, dataset)
    transform = None if function is None else Transform(function, training=False)
    parse, paddings = _parser_of_inputs(files), {feature.name: feature.padding for feature in files.features}

    @tf.function
    def prepare(examples: tf.Tensor) -> Any:
        features = {name: _with_width(value, paddings.get(name)) for name, value in parse(examples).items()}
        x = select(inputs, features)
        return x if transform is None else tf.nest.map_structure(_with_width, transform(x))

    examples = tf.TensorSpec([None], tf.string, "examples")
    prepared = prepare.get_concrete_function(examples)
    if calls_python(prepared.graph.as_graph_def()):
        raise ValueError("`transform` calls Python (`py_function`, `numpy_function`), which a SavedModel cannot hold.")
    if is_random(prepared):
        raise ValueError(
            f"`transform` is random even with `training=False`, so the exported model would be. {TAKE_TRAINING}"
        )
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


def _with_width(value: Any, padding: Any = None) -> Any:
    """A request whose lists are all empty gets one step of padding. JAX exports only for sizes from 1 on."""
    if not isinstance(value, tf.Tensor) or not value.shape.rank or value.shape[1:].is_fully_defined():
        return value
    extra = tf.concat([[0], tf.maximum(1 - tf.shape(value)[1:], 0)], 0)
    padded = tf.pad(value, tf.stack([tf.zeros_like(extra), extra], 1), constant_values=pad_value(padding, value.dtype))
    return tf.ensure_shape(padded, value.shape)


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
