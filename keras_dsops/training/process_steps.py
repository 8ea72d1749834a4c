"""What a model on JAX or torch needs, to give one device's results on batches that processes share.

MERGED: Which rows of a batch each process of a `keras.distribution` holds.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_dsops.internals.distribution import replica_count, replicated
from keras_dsops.messages import warn
from keras_dsops.plan.window import Share
from keras_dsops.tfdata.workers import Workers
from keras_dsops.training.model import has_summed_loss, moving_statistics, replace_step_functions


@dataclasses.dataclass(frozen=True, eq=False)
class ProcessShares:
    """`shares` has one for each process. Processes that hold parts of one replica of the model have the same."""

    distribution: Any
    workers: Workers
    shares: list[Share]

    @classmethod
    def of(cls, distribution: Any, workers: Workers) -> "ProcessShares":
        owners, count = _owners(distribution), replica_count(distribution)
        held = [np.flatnonzero((owners == process).any(1)).tolist() for process in range(distribution.num_processes)]
        shares = [Share(own[0], own[-1] + 1, count) for own in held if own and len(own) == own[-1] + 1 - own[0]]
        if len(shares) < len(held) or sum(share.stop - share.first for share in set(shares)) != count:
            raise ValueError(
                "Each process must have devices in the mesh, next to each other along its batch axis. Build the mesh "
                "from `keras.distribution.list_devices()`, in that order."
            )
        return cls(distribution, workers, shares)

    @property
    def own(self) -> Share:
        return self.shares[self.workers.number]

    @property
    def overlap(self) -> bool:
        return len(set(self.shares)) < len(self.shares)

    def join(self, own_rows: np.ndarray) -> np.ndarray:
        """The rows of all processes, in the order of the batch."""
        senders = [self.shares.index(share) for share in sorted(set(self.shares), key=lambda share: share.first)]
        parts = self.workers.gather(own_rows.tobytes() if self.workers.number in senders else b"")
        joined = np.frombuffer(bytearray(b"".join(parts[sender] for sender in senders)), own_rows.dtype)
        return joined.reshape(-1, *own_rows.shape[1:])


def _owners(distribution: Any) -> np.ndarray:
    """The process of each device, with a row for each replica."""
    mesh = distribution.device_mesh
    if keras.backend.backend() == "jax":
        owners = np.vectorize(lambda device: device.process_index)(mesh.backend_mesh.devices)
    else:
        owners = mesh.backend_mesh.mesh.numpy()
    axis = mesh.axis_names.index(distribution.batch_dim_name)
    return np.moveaxis(owners, axis, 0).reshape(owners.shape[axis], -1)


class _Label(NamedTuple):
    """A batch `is_whole` if every process has all of its rows."""

    shares: ProcessShares
    is_whole: bool


def labelled(batch: Any, shares: ProcessShares, is_whole: bool) -> Any:
    """The label goes on a tensor, because Keras reads batches ahead of their steps and rebuilds their structure."""
    if keras.backend.backend() == "torch":
        keras.tree.flatten(batch)[0].keras_dsops_label = _Label(shares, is_whole)
    return batch


def prepare(model: keras.Model, distribution: Any, purpose: str) -> None:
    """It changes this model alone, and nothing that is saved."""
    is_torch_data_parallel = keras.backend.backend() == "torch" and isinstance(
        distribution, keras.distribution.DataParallel
    )
    current = keras.distribution.distribution()
    if current is not distribution and not (current is None and is_torch_data_parallel):
        raise ValueError(
            "The distribution that was given to `distribute` is not the one in use. Call "
            "`keras.distribution.set_distribution(distribution)` before the model is built."
        )
    if is_torch_data_parallel and purpose != "predict" and has_summed_loss(model):
        warn(
            "torch averages over its processes, so a summed loss and its gradient are smaller than on one. Use a mean."
        )
    if keras.backend.backend() == "torch":
        if "make_train_function" not in vars(model):
            replace_step_functions(model, functools.partial(_torch_function, model))
    elif "predict_step" not in vars(model):
        model.predict_step, model.predict_function = functools.partial(_predict_everywhere, model), None


def _predict_everywhere(model: keras.Model, state: Any, data: Any) -> Any:
    """Keras would fail to return rows that lie in other processes."""
    outputs, state = type(model).predict_step(model, state, data)
    if (distribution := keras.distribution.distribution()) is None:
        return outputs, state

    def everywhere(output: Any) -> Any:
        return keras.distribution.distribute_tensor(output, replicated(distribution, output.ndim))

    return keras.tree.map_structure(everywhere, outputs), state


def _torch_function(model: keras.Model, kind: str) -> Callable[[list[Any]], Any]:
    getattr(type(model), f"make_{kind}_function")(model, force=True)
    stock = getattr(model, f"{kind}_function")
    return functools.partial(_predict, stock) if kind == "predict" else functools.partial(_update, model, kind, stock)


def _label_of(batch: Any) -> _Label | None:
    return getattr(keras.tree.flatten(batch)[0], "keras_dsops_label", None)


def _update(model: keras.Model, kind: str, stock: Callable[[list[Any]], Any], batches: list[Any]) -> Any:
    logs = {}
    for batch in batches:
        label = _label_of(batch)
        if label is None or not label.shares.workers.keeps_own_metrics:
            logs = stock([batch])
            continue
        # Keras adds up the metrics of all processes, so only one may count rows that all have.
        must_forget = label.is_whole and not label.shares.workers.is_chief
        before = [(variable, variable.value.clone()) for variable in model.metrics_variables] if must_forget else []
        logs = stock([batch])
        for variable, value in before:
            variable.assign(value)
        if label.is_whole:
            logs = logs | {name: value for name, value in model.get_metrics_result().items() if name in logs}
        if kind == "train":
            _average(moving_statistics(model))
    return logs


def _average(variables: list[keras.Variable]) -> None:
    """Keras lets each process keep its own, so that the same row would get different predictions."""
    torch = sys.modules["torch"]
    if variables:
        joined = torch.cat([variable.value.detach().flatten() for variable in variables])
        torch.distributed.all_reduce(joined)
        means = (joined / torch.distributed.get_world_size()).split([variable.value.numel() for variable in variables])
        for variable, mean in zip(variables, means, strict=True):
            variable.assign(mean.reshape(variable.shape))


def _predict(stock: Callable[[list[Any]], Any], batches: list[Any]) -> Any:
    """Keras would give each process only its own rows."""
    if (label := _label_of(batches[0])) is None:
        return stock(batches)

    def all_rows(batch: Any) -> Any:
        outputs, own = keras.tree.map_structure(keras.ops.convert_to_numpy, stock([batch])), _label_of(batch)
        # Under `ModelParallel`, Keras splits the outputs of a whole batch too.
        has_all = own and own.is_whole and isinstance(label.shares.distribution, keras.distribution.DataParallel)
        return outputs if has_all else keras.tree.map_structure(label.shares.join, outputs)

    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *map(all_rows, batches))
