"""Which rows of a batch each process of a `keras.distribution` holds."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_dsops.internals.keras_layouts import replica_count
from keras_dsops.keras_support.workers import Workers
from keras_dsops.plan.window import Share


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
