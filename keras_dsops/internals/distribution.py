"""How Keras takes in distributed input, and how a `keras.distribution` lays a batch out over its devices."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import data_adapter_utils, tf_dataset_adapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from keras_dsops.internals.fit import running_call
from keras_dsops.ops.internals import DistributedDataset, is_default_strategy, spec_of_one_replica


def replica_count(distribution: Any) -> int:
    """The devices along its batch axis."""
    mesh = distribution.device_mesh
    return mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]


def replicated(distribution: Any, rank: int) -> keras.distribution.TensorLayout:
    return keras.distribution.TensorLayout([None] * rank, distribution.device_mesh)


def allow_uneven_batches(distribution: Any) -> None:
    """JAX cannot split a batch unevenly. Such a batch will go whole to every device, which needs no padding."""

    def data_layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        if shape[0] % replica_count(distribution):
            return replicated(distribution, len(shape))
        return type(distribution).get_data_layout(distribution, shape)

    distribution.get_data_layout = data_layout


def devices_needing_even_batches() -> int:
    """The replicas of the current distribution in one JAX process, unless it allows uneven batches; else 1."""
    distribution = keras.distribution.distribution()
    if distribution is None or distribution.num_processes > 1 or "get_data_layout" in vars(distribution):
        return 1
    return replica_count(distribution)


class GuardedInput(tf.distribute.DistributedDataset):
    """Distributed input that Keras accepts only if `admits_keras` says so. Custom loops can always read it.

    Keras recognises distributed input by the names of the bases of its `__class__`. This class has none of those
    names, and shows Keras one that has only when the model is known. Otherwise Keras raises "Unrecognized data
    type", with the input's `repr`. So a failure to find the model is an error, and never a wrong result.
    """

    reduce = DistributedDataset.reduce  # AutoGraph runs a `for` loop with it.

    def admits_keras(self) -> bool:
        raise NotImplementedError

    def for_model(self, model: Any) -> "GuardedInput":
        """The same data, in the form that a prepared model reads. It always admits Keras."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DistributedDataset if self.admits_keras() else type(self)


def replace_first_build(model: Any, build: Callable[[Any], None]) -> None:
    """Has `build(element_spec)` called where Keras would read a batch and average it over the replicas."""
    stock = model._maybe_symbolic_build

    def from_specs(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or is_default_strategy(model.distribute_strategy):
            stock(iterator, data_batch)
        elif any(model._get_unbuilt_components()):
            build(spec_of_one_replica(iterator.data_adapter.get_tf_dataset().element_spec))

    model._maybe_symbolic_build = from_specs


class SharedInput(DataAdapter):
    """Keras takes a `DataAdapter` as it is, and so does not shard it again.

    The first thing that it asks of one is its length. That puts an adapter for this one call in its place, and makes
    Keras read `device_batches`. If the call is not found on the stack, reading is an error.
    """

    map: Callable[..., "SharedInput"]

    def device_batches(self) -> Iterator[Any]:
        raise NotImplementedError

    @property
    def num_batches(self) -> int | None:
        if (call := running_call()) is None or not call.setup:
            self._refuse()
        loop, class_weight = call.setup["self"], call.setup["class_weight"]
        adapter = loop.data_adapter = object.__new__(tf_dataset_adapter.TFDatasetAdapter)
        adapter._dataset = self.map(tf_dataset_adapter.make_class_weight_map_fn(class_weight)) if class_weight else self
        steps = loop.steps_per_execution
        loop._get_iterator = lambda: _for_trainer(adapter._dataset.device_batches(), steps)
        return adapter.num_batches

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise RuntimeError(
            "This version of Keras cannot read what `distribute` returns for several processes. Upgrade keras_dsops."
        )

    get_numpy_iterator = get_jax_iterator = get_torch_dataloader = get_tf_dataset = _refuse


def _for_trainer(batches: Iterator[Any], steps_per_execution: int) -> Iterator[Any]:
    if keras.backend.backend() != "jax":
        return batches
    import jax

    if steps_per_execution > 1:  # Batches with different layouts cannot be stacked, so they run one by one.
        single = batches
        groups = iter(lambda: list(itertools.islice(single, steps_per_execution)), [])
        batches = map(data_adapter_utils.PartialBatchList, groups)
    return batches if jax.default_backend() == "cpu" else _one_ahead(batches)


def _one_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """So that a batch is on its way to the accelerators during the step before."""
    return (current for current, _ in itertools.pairwise(itertools.chain(batches, [None])))


def on_devices(batch: Any, layout_of: Callable[[tuple[int, ...]], keras.distribution.TensorLayout]) -> Any:
    """From this process's arrays to the backend's tensors, as Keras converts them."""
    if keras.backend.backend() == "jax":
        from keras.src.backend.jax.trainer import _data_to_jax_arrays_on_devices as convert
    else:
        from keras.src.backend.torch.trainer import _distribute_data as convert
    return convert(batch, keras.tree.map_structure(lambda part: layout_of(part.shape).backend_layout, batch))
