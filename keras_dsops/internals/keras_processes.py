"""How the JAX and torch trainers take in batches that are already shared among processes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
from keras.src.trainers.data_adapters import data_adapter_utils, tf_dataset_adapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from keras_dsops.internals.keras_requests import frame_of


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
        if (setup := frame_of("keras.src.trainers.epoch_iterator", "__init__")) is None:
            self._refuse()
        loop, class_weight = setup.f_locals["self"], setup.f_locals["class_weight"]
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
