"""How a `keras.distribution.DataParallel` lays a batch out over its devices."""

import keras


def allow_uneven_batches(distribution: keras.distribution.DataParallel) -> None:
    """JAX cannot split a batch unevenly. Such a batch will go whole to every device, which needs no padding."""
    devices = distribution.device_mesh.shape[0]

    def data_layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        if shape[0] % devices:
            return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)
        return type(distribution).get_data_layout(distribution, shape)

    distribution.get_data_layout = data_layout


def devices_needing_even_batches() -> int:
    """The devices of the current `DataParallel`, unless it allows uneven batches; else 1."""
    distribution = keras.distribution.distribution()
    is_stock = isinstance(distribution, keras.distribution.DataParallel) and "get_data_layout" not in vars(distribution)
    return distribution.device_mesh.shape[0] if is_stock else 1
