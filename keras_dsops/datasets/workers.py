"""Small agreements among the processes of one job, above all on the order of the data.

Every one of them must make the same calls.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_dsops.catalog.shards import FACTS_OF_RECORDS, digest
from keras_dsops.datasets.base import DescribedDataset
from keras_dsops.internals.distribution import process_count
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.positions import Positions
from keras_dsops.messages import differences

DISTRIBUTE = "Pass `keras_dsops.distribute(dataset, distribution)` in its place."


class Workers:
    """A process that works alone. Subclasses reach others.

    Attributes:
        number: This process's, from 0.
        keeps_own_metrics: Whether the metrics of a model count only this process's rows.
    """

    number = 0
    is_alone = True
    keeps_own_metrics = False

    @property
    def is_chief(self) -> bool:
        return self.number == 0

    def _stack(self, row: np.ndarray) -> np.ndarray:
        """Everyone's row, the chief's first. All have one length, and are `int32` or `uint8`."""
        return row[None]

    def gather(self, data: bytes) -> list[bytes]:
        sizes = self._stack(np.array([len(data)], np.int32))[:, 0].tolist()
        rows = self._stack(np.frombuffer(bytearray(data.ljust(max(*sizes, 1))), np.uint8))
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def any(self, *flags: bool) -> list[bool]:
        return [bool(column.any()) for column in self._stack(np.array(flags, np.int32)).T]

    def exchange(self, value: Any) -> list[Any]:
        """Everyone's JSON value, the chief's first."""
        return [json.loads(text) for text in self.gather(json.dumps(value).encode())]

    def agree(self, facts: dict[str, Any], fix: str) -> None:
        """Fails on all workers if any differs, where carrying on would hang."""
        first, *others = self.exchange(facts)
        for other in others:
            if changes := differences(first, other, "on one is", "on another"):
                raise ValueError(f"The workers disagree: {changes}. {fix}")

    def whole_value(self, variable: keras.Variable) -> np.ndarray:
        """Even if the workers each hold a part of it."""
        return np.asarray(keras.ops.convert_to_numpy(variable), variable.dtype)


class _JaxProcesses(Workers):
    is_alone = False

    def __init__(self) -> None:
        from jax.experimental import multihost_utils

        self._all_gather = multihost_utils.process_allgather
        self.number = sys.modules["jax"].process_index()

    def _stack(self, row: np.ndarray) -> np.ndarray:
        return self._all_gather(row)

    def whole_value(self, variable: keras.Variable) -> np.ndarray:
        value = variable.value
        is_here = value.is_fully_addressable or value.is_fully_replicated
        return np.array(value if is_here else self._all_gather(value, tiled=True), variable.dtype)


class _TorchProcesses(Workers):
    is_alone = False

    def __init__(self, distribution: Any) -> None:
        self._torch = sys.modules["torch"]
        self.number = self._torch.distributed.get_rank()
        self.keeps_own_metrics = not isinstance(distribution, keras.distribution.ModelParallel)

    def _stack(self, row: np.ndarray) -> np.ndarray:
        own = keras.ops.convert_to_tensor(row)  # On the GPU if there is one, since NCCL takes nothing else.
        rows = [self._torch.empty_like(own) for _ in range(self._torch.distributed.get_world_size())]
        self._torch.distributed.all_gather(rows, own)
        return self._torch.stack(rows).cpu().numpy()


def processes_under(distribution: Any) -> Workers:
    """Those that train one model on JAX or torch. Keras joins torch's even if `distribution` is `None`."""
    backend = keras.backend.backend()
    if backend == "jax" and process_count(distribution) > 1:
        return _JaxProcesses()
    if backend == "torch" and (group := sys.modules["torch"].distributed).is_initialized():
        return _TorchProcesses(distribution) if group.get_world_size() > 1 else Workers()
    return Workers()


def is_sharded_by_keras() -> bool:
    """Whether every process is to read the same batches, of which Keras then keeps its rows."""
    distribution = keras.distribution.distribution()
    return process_count(distribution) > 1 and distribution.auto_shard_dataset


def agree_on_order(workers: Workers, positions: Positions) -> None:
    """All take the chief's seed, unless one was given, and its place."""
    cursor = positions.cursor
    facts = positions.description.facts() | {"seed": cursor.seed if cursor.is_seeded else None}
    workers.agree(facts, "Give all the same data and arguments.")
    own = [cursor.seed, *cursor.leader.next_start()]
    if (chiefs := workers.exchange(own)[0]) != own:
        cursor.reset(*chiefs)
    cursor.is_agreed = True


def agreed_cursor(dataset: Any, workers: Workers) -> Cursor | None:
    """One that all workers keep in step; `None` if there are no others."""
    if workers.is_alone:
        return None
    if not isinstance(dataset, DescribedDataset):
        raise ValueError(
            "Only what `parsed_tfrecords` returns can be shared exactly among workers. Use `transform=`, or call "
            "`map`, `repeat` or `take` on the result of `distribute`."
        )
    agree_on_order(workers, dataset._positions)
    if dataset._description.first.arguments.index is False:
        raise ValueError(
            "Streamed files cannot be shared exactly among workers, as their length is unknown. "
            "Leave out `index=False`."
        )
    return dataset._cursor.fork()


def check_processes(purpose: str, positions: Positions, methods: Sequence[str], length: int) -> None:
    """Without `distribute`, makes each record come once among the processes, or raises. Each may have its own files."""
    distribution = keras.distribution.distribution()
    workers = processes_under(distribution)
    if workers.is_alone or not (purpose == "fit" or is_sharded_by_keras()):
        return
    facts = positions.description.facts()
    records = digest([facts[name] for name in FACTS_OF_RECORDS])
    rows = getattr(distribution, "data_shard_id", workers.number)
    all_records, all_rows, lengths = map(set, zip(*workers.exchange([records, rows, length]), strict=True))
    if is_sharded_by_keras() or len(all_rows) == 1 or ("shard" in methods and len(all_records) == 1):
        if cause := "`shuffle`" if "shuffle" in methods else positions.description.cause_of_unfixed_order:
            raise ValueError(
                f"With {cause}, each process would get other batches, and records would be lost. {DISTRIBUTE}"
            )
        agree_on_order(workers, positions)
    elif len(all_records) < len(all_rows) and "filter" not in methods:
        raise ValueError(f"Several processes would each train on all of these records. {DISTRIBUTE}")
    if len(lengths) > 1:
        raise ValueError(
            f"The processes have {min(lengths):,} to {max(lengths):,} batches, so some would wait for ever. Give each "
            "all of the files, and pass `keras_dsops.distribute(dataset, distribution)`."
        )
