"""Batches whose width varies, in a model that XLA compiles."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.batches.elements import named_parts
from keras_dsops.messages import listing, warn
from keras_dsops.ops import stages
from keras_dsops.passes.traits import Traits

_warned = weakref.WeakSet[keras.Model]()


def warn_of_compiling_often(model: keras.Model, traits: Traits, element_spec: Any) -> None:
    is_compiled = keras.backend.backend() != "torch" and model.jit_compile and not model.run_eagerly
    if not is_compiled or traits.has_few_widths or model in _warned or not (varying := _varying(element_spec)):
        return
    _warned.add(model)
    if traits.lists_of_any_width:
        name = traits.lists_of_any_width[0]
        fix = (
            f"Pass `batching=keras_dsops.Bucket({name!r})` for a few widths, or for one, "
            f"`features={{{name!r}: keras_dsops.Padded(length)}}`."
        )
    else:
        fix = "Give them one width, as `Boxes(max_boxes=)` and `TextVectorization(output_sequence_length=)` do."
    warn(
        f"The width of {listing(varying)} varies from batch to batch, and XLA compiles the model again for each new "
        f"width, which can take far longer than the steps do. {fix}"
    )


def for_several_steps_a_call(model: keras.Model, dataset: Any) -> Any:
    """On JAX, Keras stacks batches of a static size whatever their widths, and fails. It checks the others first."""
    is_stacked = keras.backend.backend() == "jax" and model.steps_per_execution > 1
    if not (is_stacked and isinstance(dataset, tf.data.Dataset) and _varying(spec := dataset.element_spec)):
        return dataset

    def of_any_size(part: Any) -> Any:
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if isinstance(part, tf.TensorSpec) else part

    return stages.with_spec(dataset, tf.nest.map_structure(of_any_size, spec))


def _varying(element_spec: Any) -> list[str]:
    dense = ((name, spec) for name, spec in named_parts(element_spec) if isinstance(spec, tf.TensorSpec))
    return [name for name, spec in dense if spec.shape.rank and not spec.shape[1:].is_fully_defined()]
