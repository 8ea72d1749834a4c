"""The arrays in a checkpoint that belong to the model: weights, optimizers, metrics and random state."""

import sys

import keras
import numpy as np

from keras_dsops.keras_support.workers import Workers
from keras_dsops.resuming.checkpoints import Checkpoint


def values_of(model: keras.Model, workers: Workers) -> dict[str, list[np.ndarray]]:
    """They do not depend on the number of workers, but for torch's random state: `random_1` is the second one's."""
    groups = {"model": model.variables, "optimizer": _optimizer_variables(model), "metrics": model.metrics_variables}
    values = {group: list(map(workers.whole_value, variables)) for group, variables in groups.items()}
    if workers.keeps_own_metrics:
        values["metrics"] = [np.sum(_of_all(workers, value), 0, value.dtype) for value in values["metrics"]]
    chiefs, *others = list(zip(*(_of_all(workers, state) for state in torch_random()), strict=True)) or [()]
    return values | {"random": list(chiefs)} | {f"random_{n}": list(states) for n, states in enumerate(others, 1)}


def _of_all(workers: Workers, value: np.ndarray) -> list[np.ndarray]:
    return [np.frombuffer(data, value.dtype).reshape(value.shape) for data in workers.gather(value.tobytes())]


def restore(model: keras.Model, checkpoint: Checkpoint, workers: Workers, with_metrics: bool = False) -> None:
    checkpoint.restore("model", model.variables)
    checkpoint.restore("optimizer", _optimizer_variables(model))
    if with_metrics and (workers.is_chief or not workers.keeps_own_metrics):
        checkpoint.restore("metrics", model.metrics_variables)
    set_torch_random(checkpoint.values.get(f"random_{workers.number}", checkpoint.values["random"]))


def _optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    """A model with its own `train_step`, such as a GAN, may hold several optimizers."""
    optimizers = (value for _, value in sorted(vars(model).items()) if isinstance(value, keras.optimizers.Optimizer))
    return [variable for optimizer in optimizers for variable in optimizer.variables]


def torch_random() -> list[np.ndarray]:
    """On torch, Dropout draws from the global generators and not from a variable."""
    if keras.backend.backend() != "torch":
        return []
    torch = sys.modules["torch"]
    return [state.numpy() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def set_torch_random(states: list[np.ndarray]) -> None:
    if states and keras.backend.backend() == "torch":
        torch = sys.modules["torch"]
        on_cpu, *on_gpus = map(torch.tensor, states)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
