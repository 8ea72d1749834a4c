"""How Keras takes in distributed input, and how a `keras.distribution` lays a batch out over its devices."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_dsops.internals.fit import KerasCall
from keras_dsops.internals.private import private, replace


def process_count(distribution: Any) -> int:
    """Keras made it public in 3.15."""
    return 1 if distribution is None else getattr(distribution, "num_processes", None) or distribution._num_process


def can_shard_datasets() -> bool:
    """Before 3.16, Keras shares a dataset among processes by its files, and this package's datasets show none."""
    return hasattr(private("trainers.data_adapters.tf_dataset_adapter:TFDatasetAdapter"), "_distribute_dataset")


def replica_count(distribution: Any) -> int:
    """The devices along its batch axis."""
    mesh = distribution.device_mesh
    return mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]


def replicated(distribution: Any, rank: int) -> keras.distribution.TensorLayout:
    return keras.distribution.TensorLayout([None] * rank, distribution.device_mesh)


def layout_for(distribution: Any, shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
    """JAX cannot split a batch unevenly. Such a batch goes whole to every device, which needs no padding."""
    if shape[0] % replica_count(distribution):
        return replicated(distribution, len(shape))
    return type(distribution).get_data_layout(distribution, shape)


def allow_uneven_batches(distribution: Any) -> None:
    replace(distribution, get_data_layout=functools.partial(layout_for, distribution))


def torch_device() -> Any:
    """Where Keras puts its tensors."""
    return keras.ops.zeros(()).device


def devices_needing_even_batches() -> int:
    """The replicas of the current distribution in one JAX process, unless it allows uneven batches; else 1."""
    distribution = keras.distribution.distribution()
    if distribution is None or process_count(distribution) > 1 or "get_data_layout" in vars(distribution):
        return 1
    return replica_count(distribution)


def read_from_devices(call: KerasCall, device_batches: Callable[[], Iterator[Any]]) -> None:
    """Has the call's steps take these batches, which are laid out over the devices already."""
    steps = call.setup["self"].steps_per_execution
    replace(call.setup["self"], _get_iterator=lambda: _for_trainer(device_batches(), steps))


def lay_out_each_batch(call: KerasCall) -> None:
    """Before 3.16, Keras gives all batches the layout of the first, which an uneven one cannot have."""
    loop, distribution = call.setup["self"], keras.distribution.distribution()
    is_fixed = keras.backend.backend() == "jax" and hasattr(loop, "_get_distributed_iterator")
    if is_fixed and "get_data_layout" in getattr(distribution, "__dict__", ()):
        batches = loop.data_adapter.get_jax_iterator
        read_from_devices(call, lambda: (on_devices(batch, distribution.get_data_layout) for batch in batches()))


def _for_trainer(batches: Iterator[Any], steps_per_execution: int) -> Iterator[Any]:
    if keras.backend.backend() != "jax":
        return batches
    import jax

    # Since 3.16, Keras stacks an execution's batches. Those with different layouts cannot be, so they run one by one.
    one_by_one = getattr(private("trainers.data_adapters:data_adapter_utils"), "PartialBatchList", None)
    if steps_per_execution > 1 and one_by_one:
        single = batches
        batches = map(one_by_one, iter(lambda: list(itertools.islice(single, steps_per_execution)), []))
    return batches if jax.default_backend() == "cpu" else _one_ahead(batches)


def _one_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """So that a batch is on its way to the accelerators during the step before."""
    return (current for current, _ in itertools.pairwise(itertools.chain(batches, [None])))


def on_devices(batch: Any, layout_of: Callable[[tuple[int, ...]], keras.distribution.TensorLayout]) -> Any:
    """From this process's arrays to the backend's tensors, as Keras converts them."""
    trainer = f"backend.{keras.backend.backend()}.trainer"
    convert = private(f"{trainer}:_data_to_jax_arrays_on_devices", f"{trainer}:_distribute_data")
    return convert(batch, keras.tree.map_structure(lambda part: layout_of(part.shape).backend_layout, batch))
