"""How a `keras.distribution` lays a batch out over its devices."""

from typing import Any

import keras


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
