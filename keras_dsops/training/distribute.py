"""`distribute`."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.distribution import allow_uneven_batches, replica_count
from keras_dsops.loader.cursor import Cursor
from keras_dsops.ops import internals
from keras_dsops.ops.common import check_dataset
from keras_dsops.ops.multi_device import HOST
from keras_dsops.plan.window import Share
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.workers import StrategyWorkers, Workers, agree_on_order, processes_under
from keras_dsops.training.process_steps import ProcessShares
from keras_dsops.training.processes import ProcessDataset
from keras_dsops.training.replicas import DistributedDataset, Sharing
from keras_dsops.training.sized import own_rows, whole_batches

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
            "Under another strategy on one machine, such "
            "as TPUStrategy, leave `distribute` out and pass the dataset straight to `fit`. That needs dense numeric "
            'features, a `batch_size` that is a multiple of the replicas, and `remainder="drop"` or `remainder="pad"`.'
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError("A `tf.distribute` strategy needs Keras's TensorFlow backend. Pass a `DataParallel`.")
    workers = StrategyWorkers(strategy)
    share = workers.share
    if workers.is_alone:
        with tf.device(HOST):
            return _on_one_machine(dataset, strategy, share)
    cursor = _agreed_cursor(dataset, workers)
    _check_batch_size(dataset._description.batch_spec.batch_size, share)
    with tf.device(HOST):
        return _among_workers(dataset, strategy, share, cursor)


def _agreed_cursor(dataset: tf.data.Dataset, workers: Workers) -> Cursor:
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


def _check_batch_size(batch_size: int, share: Share) -> None:
    if batch_size < share.replicas:
        raise ValueError(f"`batch_size` is the global batch, so it must be at least the {share.replicas} replicas.")


def _on_one_machine(dataset: tf.data.Dataset, strategy: tf.distribute.Strategy, share: Share) -> DistributedDataset:
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    if not specs or not all(spec.shape.rank for spec in specs):
        raise ValueError(f"`dataset` must hold batches. Its elements are {dataset.element_spec}.")
    smallest, may_block = specs[0].shape[0], False
    if isinstance(dataset, RecordDataset):
        description = dataset._description
        _check_batch_size(description.batch_spec.batch_size, share)
        smallest, may_block = description.last_batch_size, description.may_block
    again = functools.partial(_on_one_machine, strategy=strategy, share=share)
    return DistributedDataset(
        whole_batches(dataset), Sharing(strategy, share, (smallest or 1) < share.replicas, may_block, again), dataset
    )


def _among_workers(
    dataset: RecordDataset, strategy: tf.distribute.Strategy, share: Share, cursor: Cursor
) -> DistributedDataset:
    description = dataset._description
    again = functools.partial(_among_workers, strategy=strategy, share=share, cursor=cursor)
    sharing = Sharing(
        strategy, share, (description.last_batch_size or 0) < share.replicas, description.may_block, again
    )
    return DistributedDataset(own_rows(dataset, share, cursor), sharing, dataset)


def _for_distribution(dataset: tf.data.Dataset, distribution: Any) -> Any:
    if keras.backend.backend() not in ("jax", "torch"):
        raise ValueError("A `keras.distribution` needs Keras's JAX or torch backend. Pass a `tf.distribute` strategy.")
    workers, replicas = processes_under(distribution), replica_count(distribution)
    if workers.is_alone and keras.backend.backend() == "torch" and replicas > 1:
        raise ValueError(
            f"On torch, each of the {replicas} devices needs a process. Start the script with `torchrun`, and call "
            "`keras.distribution.initialize()` before the distribution is made."
        )
    cursor = None if workers.is_alone else _agreed_cursor(dataset, workers)
    if isinstance(dataset, RecordDataset) and (batch_size := dataset._description.batch_spec.batch_size) % replicas:
        raise ValueError(f"`batch_size` must be a multiple of the {replicas} devices. Received: {batch_size}")
    if cursor is None:
        allow_uneven_batches(distribution)
        return dataset
    with tf.device(HOST):
        return ProcessDataset.of(dataset, ProcessShares.of(distribution, workers), cursor)
