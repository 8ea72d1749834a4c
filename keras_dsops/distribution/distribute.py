"""`distribute`."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops import internals
from keras_dsops.batches.assembly import PassStart
from keras_dsops.batches.weights import zero_weights
from keras_dsops.dataset.access import positions_of, share_of, traits_of
from keras_dsops.dataset.record_dataset import RecordDataset
from keras_dsops.distribution.replicas import DistributedDataset, Sharing
from keras_dsops.distribution.workers import Workers
from keras_dsops.internals.keras_layouts import allow_uneven_batches
from keras_dsops.ops import stages
from keras_dsops.ops.common import check_dataset
from keras_dsops.ops.multi_device import HOST
from keras_dsops.ops.rows import row_count
from keras_dsops.passes.cursor import Cursor
from keras_dsops.passes.graph import passes
from keras_dsops.plan.window import Share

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
        strategy: The default, OneDevice, Mirrored or MultiWorkerMirrored strategy, or, on JAX, a
            `keras.distribution.DataParallel`.

    Returns:
        A dataset for `fit`, `evaluate`, `predict` and custom loops. It keeps `map`, `prefetch`, `repeat` and `take`.
    """
    check_dataset(dataset)
    if isinstance(strategy, keras.distribution.DataParallel):
        return _for_data_parallel(dataset, strategy)
    if not (isinstance(strategy, _STRATEGIES) or internals.is_default_strategy(strategy)):
        raise TypeError(
            "`strategy` must be the default, OneDevice, Mirrored or MultiWorkerMirrored strategy, or a "
            f"`keras.distribution.DataParallel`. Received: {strategy!r}. Under another strategy on one machine, such "
            "as TPUStrategy, leave `distribute` out and pass the dataset straight to `fit`. That needs dense numeric "
            'features, a `batch_size` that is a multiple of the replicas, and `remainder="drop"` or `remainder="pad"`.'
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError("A `tf.distribute` strategy needs Keras's TensorFlow backend. On JAX, pass a `DataParallel`.")
    workers = Workers(strategy)
    share = workers.share
    if workers.is_alone:
        with tf.device(HOST):
            return _on_one_machine(dataset, strategy, share)
    if not isinstance(dataset, RecordDataset):
        raise ValueError(
            "Only what `parsed_tfrecords` returns can be shared exactly among workers. Use `transform=`, or call "
            "`map`, `repeat` or `take` on the result of `distribute`."
        )
    traits, positions = traits_of(dataset), positions_of(dataset)
    cursor = positions.cursor
    workers.agree(
        positions.facts | {"seed": cursor.seed if cursor.is_seeded else None}, "Give all the same data and arguments."
    )
    cursor.seek(*workers.exchange([cursor.seed, cursor.leader.epoch, cursor.leader.step])[0])
    if not traits.can_seek:
        raise ValueError(
            "Streamed files cannot be shared exactly among workers, as their length is unknown. Pass `index=True`."
        )
    _check_batch_size(traits.batching.batch_size, share)
    with tf.device(HOST):
        return _among_workers(dataset, strategy, share, cursor.fork())


def _check_batch_size(batch_size: int, share: Share) -> None:
    if batch_size < share.replicas:
        raise ValueError(f"`batch_size` is the global batch, so it must be at least the {share.replicas} replicas.")


def _on_one_machine(dataset: tf.data.Dataset, strategy: tf.distribute.Strategy, share: Share) -> DistributedDataset:
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    if not specs or not all(spec.shape.rank for spec in specs):
        raise ValueError(f"`dataset` must hold batches. Its elements are {dataset.element_spec}.")
    smallest, may_block = specs[0].shape[0], False
    if isinstance(dataset, RecordDataset):
        traits = traits_of(dataset)
        _check_batch_size(traits.batching.batch_size, share)
        smallest, may_block = traits.last_batch_size, traits.may_block
    with internals.tracing(own_code=True):
        sized = stages.apply(
            dataset,
            lambda *parts: (element := parts if type(dataset.element_spec) is tuple else parts[0], row_count(element)),
        )
    again = functools.partial(_on_one_machine, strategy=strategy, share=share)
    return DistributedDataset(
        sized, Sharing(strategy, share, (smallest or 1) < share.replicas, may_block, again), dataset
    )


def _among_workers(
    dataset: RecordDataset, strategy: tf.distribute.Strategy, share: Share, cursor: Cursor
) -> DistributedDataset:
    traits, own_pass = traits_of(dataset), share_of(dataset, share)
    batch_size, steps, last = traits.batching.batch_size, traits.steps or 0, traits.last_batch_size or 0
    ends_with_only_fillers = traits.is_padded and traits.short_rows and not share.rows(traits.short_rows)

    def with_size(element: Any, step: tf.Tensor) -> Any:
        if ends_with_only_fillers:
            x, y, weight = element
            element = x, y, zero_weights(y, weight, tf.fill([len(share.rows(batch_size))], step < steps - 1))
        return element, tf.where(step < steps - 1, np.int64(batch_size), np.int64(last))

    def sized_pass(start: PassStart) -> tf.data.Dataset:
        return stages.apply(tf.data.Dataset.zip(own_pass(start), start.steps()), with_size)

    again = functools.partial(_among_workers, strategy=strategy, share=share, cursor=cursor)
    return DistributedDataset(
        passes(cursor, sized_pass, steps),
        Sharing(strategy, share, last < share.replicas, traits.may_block, again),
        dataset,
    )


def _for_data_parallel(dataset: tf.data.Dataset, distribution: keras.distribution.DataParallel) -> tf.data.Dataset:
    if keras.backend.backend() != "jax" or distribution.num_processes > 1:
        raise ValueError("`DataParallel` is supported on Keras's JAX backend, in one process.")
    devices = distribution.device_mesh.shape[0]
    if isinstance(dataset, RecordDataset) and (batch_size := traits_of(dataset).batching.batch_size) % devices:
        raise ValueError(f"`batch_size` must be a multiple of the {devices} devices. Received: {batch_size}")
    allow_uneven_batches(distribution)
    return dataset
