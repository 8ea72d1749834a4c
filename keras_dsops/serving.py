"""`export`."""

import gc
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.messages import warn
from keras_dsops.ops.python_calls import calls_python
from keras_dsops.pipeline.dataset import RecordDataset, parts_of
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.roles import names_in, select
from keras_dsops.pipeline.transform import TAKE_TRAINING, Transform, is_random
from keras_dsops.records import paths


def export(model: keras.Model, path: paths.Path, dataset: RecordDataset) -> None:
    """Writes a SavedModel that answers raw records as `model.predict(dataset)` would.

    Its `serving_default` takes `examples`, a vector of serialized records, which need no label. It holds the
    dataset's parsing, `inputs` and `transform`, and loads without this package.

    >>> export(model, "serving/1", train)
    >>> tf.saved_model.load("serving/1").signatures["serving_default"](examples=records)
    """
    recipe, _ = parts_of(dataset)
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError("`model` must be a `keras.Model` that has been built or trained.")
    if keras.backend.backend() not in ("tensorflow", "jax"):
        raise ValueError("Export needs the TensorFlow or JAX backend. Save the model as `.keras`, and load it on one.")
    inputs, transform = recipe.roles.inputs, recipe.transform and Transform(recipe.transform.function, training=False)
    parser = Parser(dataset.schema.select(names_in(inputs, "inputs")))

    @tf.function
    def prepare(examples: tf.Tensor) -> Any:
        x = select(inputs, parser.function(examples))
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
    root.weights, root.tables = list(traced.variables), _tables_used_by(traced)
    tf.saved_model.save(root, paths.normalise(path), {"serving_default": traced})


def _tables_used_by(function: Any) -> list[Any]:
    """A SavedModel needs the owner of each lookup table, but a trace knows only their handles."""
    handles = {id(tensor) for tensor in function.captured_inputs}
    resources = (
        item for item in gc.get_objects() if issubclass(type(item), tf.saved_model.experimental.TrackableResource)
    )
    return [resource for resource in resources if id(resource.resource_handle) in handles]
