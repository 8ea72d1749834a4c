"""`distribute`."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops import internals
from keras_dsops.distribution.replicas import Dealing, DistributedDataset
from keras_dsops.distribution.workers import Workers
from keras_dsops.ops import stages
from keras_dsops.ops.common import check_dataset
from keras_dsops.ops.multi_device import HOST
from keras_dsops.ops.rows import row_count
from keras_dsops.pipeline.cursor import Cursor
from keras_dsops.pipeline.dataset import RecordDataset, parts_of, passes
from keras_dsops.pipeline.graph import one_pass
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.recipe import Recipe
from keras_dsops.pipeline.weights import zero_weights
from keras_dsops.plan.epoch import Share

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
    recipe, cursor = parts_of(dataset)
    workers.agree(
        recipe.facts() | {"seed": cursor.seed if cursor.is_seeded else None}, "Give all the same data and arguments."
    )
    cursor.seek(*workers.exchange([cursor.seed, cursor.leader.epoch, cursor.leader.step])[0])
    if not isinstance(recipe.reader, Layout):
        raise ValueError(
            "Streamed files cannot be shared exactly among workers, as their length is unknown. Pass `index=True`."
        )
    _check_batch_size(recipe.batch_size, share)
    with tf.device(HOST):
        return _among_workers(dataset, strategy, share, cursor.fork())


def _check_batch_size(batch_size: int, share: Share) -> None:
    if batch_size < share.replicas:
        raise ValueError(f"`batch_size` is the global batch, so it must be at least the {share.replicas} replicas.")


def _last_batch_size(recipe: Recipe) -> int | None:
    if recipe.remainder != "keep" and not recipe.drops_fillers:
        return recipe.batch_size
    return None if recipe.num_records is None else recipe.num_records % recipe.batch_size or recipe.batch_size


def _on_one_machine(dataset: tf.data.Dataset, strategy: tf.distribute.Strategy, share: Share) -> DistributedDataset:
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    if not specs or not all(spec.shape.rank for spec in specs):
        raise ValueError(f"`dataset` must hold batches. Its elements are {dataset.element_spec}.")
    smallest, may_block = specs[0].shape[0], False
    if isinstance(dataset, RecordDataset):
        recipe, _ = parts_of(dataset)
        _check_batch_size(recipe.batch_size, share)
        smallest, may_block = _last_batch_size(recipe), recipe.service is not None
    with internals.tracing(own_code=True):
        sized = stages.apply(
            dataset,
            lambda *parts: (element := parts if type(dataset.element_spec) is tuple else parts[0], row_count(element)),
        )
    again = functools.partial(_on_one_machine, strategy=strategy, share=share)
    return DistributedDataset(
        sized, Dealing(strategy, share, (smallest or 1) < share.replicas, may_block, again), dataset
    )


def _among_workers(
    dataset: RecordDataset, strategy: tf.distribute.Strategy, share: Share, cursor: Cursor
) -> DistributedDataset:
    recipe, _ = parts_of(dataset)
    steps, last = recipe.steps or 0, _last_batch_size(recipe) or 0
    own = dataclasses.replace(recipe.in_order(), share=share)
    remainder = (recipe.num_records or 0) % recipe.batch_size
    is_all_padding = recipe.remainder == "pad" and not recipe.drops_fillers and remainder and not share.rows(remainder)

    def with_size(element: Any, step: tf.Tensor) -> Any:
        if is_all_padding:
            x, y, weight = element
            element = x, y, zero_weights(y, weight, tf.fill([own.local_batch_size], step < steps - 1))
        return element, tf.where(step < steps - 1, np.int64(recipe.batch_size), np.int64(last))

    def sized_pass(key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
        return stages.apply(
            tf.data.Dataset.zip(one_pass(own, key, start), tf.data.Dataset.range(start, steps)), with_size
        )

    again = functools.partial(_among_workers, strategy=strategy, share=share, cursor=cursor)
    return DistributedDataset(
        passes(cursor, sized_pass, steps),
        Dealing(strategy, share, last < share.replicas, recipe.service is not None, again),
        dataset,
    )


def _for_data_parallel(dataset: tf.data.Dataset, distribution: keras.distribution.DataParallel) -> tf.data.Dataset:
    """JAX cannot split a batch unevenly. Such a batch goes whole to every device, which needs no padding."""
    if keras.backend.backend() != "jax" or distribution.num_processes > 1:
        raise ValueError("`DataParallel` is supported on Keras's JAX backend, in one process.")
    devices = distribution.device_mesh.shape[0]
    if isinstance(dataset, RecordDataset) and (batch_size := parts_of(dataset)[0].batch_size) % devices:
        raise ValueError(f"`batch_size` must be a multiple of the {devices} devices. Received: {batch_size}")

    def data_layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        if shape[0] % devices:
            return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)
        return type(distribution).get_data_layout(distribution, shape)

    distribution.get_data_layout = data_layout
    return dataset
