"""`distribute`."""

from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.distribution import allow_uneven_batches, replica_count
from keras_dsops.loader.cursor import Cursor
from keras_dsops.ops import internals
from keras_dsops.ops.stages import check_dataset
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.workers import StrategyWorkers, Workers, agree_on_order, processes_under
from keras_dsops.training.processes import ProcessDataset
from keras_dsops.training.replicas import StrategyDataset, shapes_in

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


def distribute(dataset: tf.data.Dataset, strategy: Any) -> Any:
    """Shares a dataset of global batches among a strategy's replicas, with each record once an epoch.

    The global batches are the ones that one device would get, and each worker reads only its rows of them.
    Every worker must make this call, since it checks that they agree on the data.

    >>> model.fit(distribute(train, strategy), epochs=5)

    Args:
        dataset: A `RecordDataset`. On one machine, any dataset of batches will do.
        strategy: The default, OneDevice, Mirrored or MultiWorkerMirrored strategy, or, on JAX and torch, a
            `keras.distribution.DataParallel` or `ModelParallel`.

    Returns:
        A dataset for `fit`, `evaluate`, `predict` and custom loops. It keeps `map`, `prefetch`, `repeat` and `take`.
    """
    check_dataset(dataset)
    if isinstance(strategy, keras.distribution.DataParallel | keras.distribution.ModelParallel):
        return _for_distribution(dataset, strategy)
    if not (isinstance(strategy, _STRATEGIES) or internals.is_default_strategy(strategy)):
        raise TypeError(
            "`strategy` must be the default, OneDevice, Mirrored or MultiWorkerMirrored strategy, or a "
            f"`keras.distribution.DataParallel` or `ModelParallel`. Received: {strategy!r}. "
            "Under another strategy on one machine, such as TPUStrategy, leave `distribute` out and pass the dataset "
            "straight to `fit`. That needs dense numeric features, a `batch_size` that is a multiple of the replicas, "
            'and `remainder="drop"` or `remainder="pad"`.'
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError("A `tf.distribute` strategy needs Keras's TensorFlow backend. Pass a `DataParallel`.")
    workers = StrategyWorkers(strategy)
    cursor, replicas = _agreed_cursor(dataset, workers), workers.share.replicas
    if not (shapes := shapes_in(dataset)) or not all(shape.rank for shape in shapes):
        raise ValueError(f"`dataset` must hold batches. Its elements are {dataset.element_spec}.")
    if isinstance(dataset, RecordDataset) and dataset._description.batch_spec.batch_size < replicas:
        raise ValueError(f"`batch_size` is the global batch, so it must be at least the {replicas} replicas.")
    return StrategyDataset(dataset, workers, cursor)


def _agreed_cursor(dataset: tf.data.Dataset, workers: Workers) -> Cursor | None:
    """One that all workers keep in step; `None` if there are no others."""
    if workers.is_alone:
        return None
    if not isinstance(dataset, RecordDataset):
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


def _for_distribution(dataset: tf.data.Dataset, distribution: Any) -> Any:
    if keras.backend.backend() not in ("jax", "torch"):
        raise ValueError("A `keras.distribution` needs Keras's JAX or torch backend. Pass a `tf.distribute` strategy.")
    workers, replicas = processes_under(distribution), replica_count(distribution)
    if workers.is_alone and keras.backend.backend() == "torch" and replicas > 1:
        raise ValueError(
            f"On torch, each of the {replicas} devices needs a process. Start the script with `torchrun`, and call "
            "`keras.distribution.initialize()` before the distribution is made."
        )
    cursor = _agreed_cursor(dataset, workers)
    if isinstance(dataset, RecordDataset) and (batch_size := dataset._description.batch_spec.batch_size) % replicas:
        raise ValueError(f"`batch_size` must be a multiple of the {replicas} devices. Received: {batch_size}")
    if cursor is None:
        allow_uneven_batches(distribution)
        return dataset
    return ProcessDataset(dataset, workers, distribution, cursor)
