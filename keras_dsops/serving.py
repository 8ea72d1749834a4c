"""`export`."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_dsops import internals
from keras_dsops.ops.python_calls import calls_python
from keras_dsops.pipeline.dataset import RecordDataset, parts_of
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.roles import names_in, select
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
        raise ValueError(
            "Export needs the TensorFlow or JAX backend. Save the model as `.keras`, and load it on one."
        )
    inputs, transform = recipe.roles.inputs, recipe.transform
    parser = Parser(dataset.schema.select(names_in(inputs, "inputs")))

    @tf.function
    def prepare(examples: tf.Tensor) -> Any:
        with internals.tracing(own_code=True):
            x = select(inputs, parser(examples))
        return x if transform is None else transform(x)

    examples = tf.TensorSpec([None], tf.string, "examples")
    prepared = prepare.get_concrete_function(examples)
    if calls_python(prepared.graph.as_graph_def()):
        raise ValueError(
            "`transform` calls Python (`py_function`, `numpy_function`), which a SavedModel cannot hold."
        )
    x_spec = tf.nest.map_structure(tf.type_spec_from_value, prepared.structured_outputs)

    archive = keras.export.ExportArchive()
    for layer in _layers_in(transform):
        archive.track(layer)
    if keras.backend.backend() == "jax":
        predict = keras.export.ExportArchive().track_and_add_endpoint("model", model, [x_spec])
    else:
        archive.track(model)
        predict = model
    serve = tf.function(lambda examples: predict(prepare(examples)))
    serve.get_concrete_function(examples)
    archive.add_endpoint("serve", serve)
    archive.write_out(paths.normalise(path), verbose=False)


def _layers_in(transform: Any) -> list[keras.Layer]:
    """A SavedModel must know the owner of every lookup table, also of one that a function merely refers to."""
    if isinstance(transform, keras.Layer):
        return [transform]
    used = []
    if inspect.isfunction(transform):
        names = inspect.getclosurevars(transform)
        used = [*names.nonlocals.values(), *names.globals.values(), *(transform.__defaults__ or ())]
    return [item for item in keras.tree.flatten(used) if isinstance(item, keras.Layer) and item.built]
