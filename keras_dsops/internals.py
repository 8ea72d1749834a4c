"""Every use of a private part of TensorFlow or Keras. `tests/test_internals.py` fails when one moves."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.data.ops import iterator_ops, optional_ops, structured_function
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import distribute_lib, distribute_utils, input_lib, values
from tensorflow.python.eager import cancellation
from tensorflow.python.ops import parsing_config

CancellationManager = cancellation.CancellationManager
to_tensor_list = structure.to_tensor_list
from_tensor_list = structure.from_compatible_tensor_list

_is_own_code = contextvars.ContextVar("is_own_code", default=False)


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


class EagerIterator(iterator_ops.OwnedIterator):
    """An iterator whose eager reads go through `fetch`. In a `tf.function` it is a stock one."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        with tf.device("CPU:0"):
            super().__init__(dataset)
        self.is_in_graph = False

    def fetch(self) -> Any:
        raise NotImplementedError

    def arguments_of_get_next(self) -> dict[str, Any]:
        return {"iterator": self._iterator_resource, **output_signature(self.element_spec)}

    def _next_internal(self) -> Any:
        if tf.executing_eagerly():
            return self.fetch()
        self.is_in_graph = True
        return super()._next_internal()

    def get_next_as_optional(self) -> Any:
        if not tf.executing_eagerly():
            self.is_in_graph = True
            return super().get_next_as_optional()
        try:
            return _EagerOptional(self.element_spec, self.fetch())
        except tf.errors.OutOfRangeError:
            return tf.experimental.Optional.empty(self.element_spec)

    def __tf_tracing_type__(self, context: Any) -> Any:
        self.is_in_graph = True
        return super().__tf_tracing_type__(context)


class _EagerOptional(optional_ops._OptionalImpl):
    """Holds its value as it is. Packing and unpacking it, as Keras would each step, costs more than parsing it."""

    def __init__(self, element_spec: Any, value: Any) -> None:
        self._element_spec, self._value = element_spec, value

    @property
    def _variant_tensor(self) -> tf.Tensor:
        return tf.experimental.Optional.from_value(self._value)._variant_tensor

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return tf.constant(True)

    def get_value(self, name: str | None = None) -> Any:
        return self._value


class DistributedDataset(input_lib._IterableInput):
    """A base for distributed input. Keras recognises that by the name and module of a base class."""

    __module__ = "tensorflow.python.distribute.keras_dsops"

    def __init__(self) -> None:
        pass


def output_signature(element_spec: Any) -> dict[str, list[Any]]:
    """The `output_types` and `output_shapes` of a dataset op."""
    return {
        "output_types": structure.get_flat_tensor_types(element_spec),
        "output_shapes": structure.get_flat_tensor_shapes(element_spec),
    }


def trace(function: Callable[..., Any], element_spec: Any) -> tuple[Any, Any]:
    """Traces a function of dataset elements as `Dataset.map` does. Returns it, and the spec of its result."""
    wrapper = structured_function.StructuredFunctionWrapper(
        function,
        "keras_dsops",
        input_structure=element_spec,
        defun_kwargs={"experimental_ints_on_device": True} if _is_own_code.get() else None,
    )
    return wrapper.function, wrapper.output_structure


@contextlib.contextmanager
def tracing(*, own_code: bool) -> Iterator[None]:
    """Says whose functions are traced. Ours need neither AutoGraph nor placement, and both are slow.

    tf.data places and optimises a function anew for every iterator, which is most of the time to an epoch's
    first batch. With the attribute that `trace` sets, it runs the function as it is, on the CPU.
    """
    token = _is_own_code.set(own_code)
    try:
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.DISABLED if own_code else ag_ctx.Status.ENABLED):
            yield
    finally:
        _is_own_code.reset(token)


def compose_features(features: Mapping[str, Any], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the keys of each `SparseFeature` and partitioned `RaggedFeature`."""
    return parsing_config._construct_tensors_for_composite_features(features, parsed)


def per_replica(elements: Sequence[Any]) -> Any:
    """One element for each local replica, as one structure of per-replica values."""
    return distribute_utils.regroup(elements, always_wrap=len(elements) > 1)


def per_replica_spec(element_spec: Any, replicas: int) -> Any:
    if replicas == 1:
        return element_spec
    return tf.nest.map_structure(lambda spec: values.PerReplicaSpec(*[spec] * replicas), element_spec)


def is_default_strategy(strategy: object) -> bool:
    return strategy is distribute_lib._get_default_strategy()


def replace_first_build(model: Any, build: Callable[[Any], None]) -> None:
    """Has `build(element_spec)` called where Keras would read a batch and average it over the replicas."""
    stock = model._maybe_symbolic_build

    def from_specs(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or is_default_strategy(model.distribute_strategy):
            stock(iterator, data_batch)
        elif any(model._get_unbuilt_components()):
            specs = iterator.data_adapter.get_tf_dataset().element_spec
            build(tf.nest.map_structure(lambda s: s._value_specs[0] if isinstance(s, values.PerReplicaSpec) else s, specs))

    model._maybe_symbolic_build = from_specs


def pass_inputs_unconverted(layer: Any) -> None:
    """Keras would convert a layer's input to the backend's tensors, which JAX and torch cannot do for strings."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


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
    while frame and frame.f_globals.get("__name__", "").startswith(("keras_dsops.", "tensorflow.python.autograph.")):
        frame = frame.f_back
    is_keras = frame and frame.f_globals.get("__name__", "").startswith("keras.src.trainers.")
    return _keras_locals().get("self") if is_keras else None
