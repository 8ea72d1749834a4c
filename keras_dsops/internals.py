"""Every use of a private part of TensorFlow or Keras. `tests/test_internals.py` fails when one moves."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.data.ops import iterator_ops, structured_function
from tensorflow.python.data.util import structure
from tensorflow.python.ops import parsing_config

OwnedIterator = iterator_ops.OwnedIterator
to_tensor_list = structure.to_tensor_list
from_tensor_list = structure.from_compatible_tensor_list


class VariantDataset(tf.data.Dataset):
    """A dataset around a raw op's output.

    Unlike `from_variant`, it keeps its inputs and functions alive; Python callbacks in them die otherwise.
    """

    def __init__(
        self, variant: tf.Tensor, element_spec: Any, inputs: Sequence[tf.data.Dataset] = (), keep: object = None
    ) -> None:
        self._spec = element_spec
        self._upstream = list(inputs)
        self._keep = keep
        super().__init__(variant)

    def _inputs(self) -> list[tf.data.Dataset]:
        return self._upstream

    @property
    def element_spec(self) -> Any:
        return self._spec


def upstream(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset and all that it was made from."""
    yield dataset
    for source in dataset._inputs():
        yield from upstream(source)


def output_signature(element_spec: Any) -> dict[str, list[Any]]:
    """The `output_types` and `output_shapes` of a dataset op."""
    return {
        "output_types": structure.get_flat_tensor_types(element_spec),
        "output_shapes": structure.get_flat_tensor_shapes(element_spec),
    }


def trace(function: Callable[..., Any], element_spec: Any) -> tuple[Any, Any]:
    """Traces a function of dataset elements as `Dataset.map` does. Returns it, and the spec of its result."""
    wrapper = structured_function.StructuredFunctionWrapper(function, "keras_dsops", input_structure=element_spec)
    return wrapper.function, wrapper.output_structure


def autograph(enabled: bool) -> Any:
    """A context for tracing. Our own functions need no conversion, which is slow; those of users may."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED if enabled else ag_ctx.Status.DISABLED)


def compose_features(features: Mapping[str, Any], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the keys of each `SparseFeature` and partitioned `RaggedFeature`."""
    return parsing_config._construct_tensors_for_composite_features(features, parsed)


def _keras_locals() -> Mapping[str, Any]:
    """The variables of the `fit`, `evaluate` or `predict` call that this one is inside."""
    frame = inspect.currentframe()
    while frame:
        in_trainer = frame.f_globals.get("__name__", "").startswith("keras.src.backend.")
        if in_trainer and frame.f_code.co_name in ("fit", "evaluate", "predict"):
            return frame.f_locals
        frame = frame.f_back
    return {}


def model_that_asks() -> Any:
    """The model, if Keras called our caller directly to set up its input; else `None`.

    Keras has no hook for this, and it is the one moment at which both the model and the data are known.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("keras_dsops."):
        frame = frame.f_back
    is_keras = frame and frame.f_globals.get("__name__", "").startswith("keras.src.trainers.")
    return _keras_locals().get("self") if is_keras else None
