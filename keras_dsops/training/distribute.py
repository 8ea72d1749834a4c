"""`distribute`. It imports TensorFlow only for a dataset or a strategy of TensorFlow's."""

from typing import Any

import keras

from keras_dsops.arrays.record_loader import RecordLoader
from keras_dsops.arrays.shared import SharedLoader
from keras_dsops.datasets.base import DescribedDataset
from keras_dsops.datasets.processes import Processes
from keras_dsops.datasets.workers import agreed_cursor, processes_under
from keras_dsops.internals.distribution import allow_uneven_batches, replica_count


def distribute(dataset: Any, strategy: Any) -> Any:
    """Shares a dataset of global batches among a strategy's replicas, with each record once an epoch.

    The global batches are the ones that one device would get, and each worker reads only its rows of them.
    Every worker must make this call, since it checks that they agree on the data.

    >>> model.fit(distribute(train, strategy), epochs=5)

    Args:
        dataset: A `RecordDataset` or `RecordLoader`. On one machine, any `tf.data.Dataset` of batches will do.
        strategy: The default, OneDevice, Mirrored or MultiWorkerMirrored strategy, or, on JAX and torch, a
            `keras.distribution.DataParallel` or `ModelParallel`.

    Returns:
        A dataset for `fit`, `evaluate`, `predict` and custom loops. One of TensorFlow's keeps `map`, `prefetch`,
        `repeat` and `take`.
    """
    if isinstance(strategy, keras.distribution.DataParallel | keras.distribution.ModelParallel):
        return _for_distribution(dataset, strategy)
    if isinstance(dataset, RecordLoader):
        raise TypeError(
            f"A loader takes a `keras.distribution.DataParallel` or `ModelParallel`. Received: {strategy!r}. Under a "
            '`tf.distribute` strategy use `format="tf"`, and in a loop of your own, `loader.for_rank`.'
        )
    from keras_dsops.training.replicas import for_strategy

    return for_strategy(dataset, strategy)


def _for_distribution(dataset: Any, distribution: Any) -> Any:
    if not isinstance(dataset, DescribedDataset):
        from keras_dsops.ops.stages import check_dataset

        check_dataset(dataset)
    if keras.backend.backend() not in ("jax", "torch"):
        raise ValueError("A `keras.distribution` needs Keras's JAX or torch backend. Pass a `tf.distribute` strategy.")
    workers, replicas = processes_under(distribution), replica_count(distribution)
    if workers.is_alone and keras.backend.backend() == "torch" and replicas > 1:
        raise ValueError(
            f"On torch, each of the {replicas} devices needs a process. Start the script with `torchrun`, and call "
            "`keras.distribution.initialize()` before the distribution is made."
        )
    cursor = agreed_cursor(dataset, workers)
    if isinstance(dataset, DescribedDataset) and (batch_size := dataset._description.batch_spec.batch_size) % replicas:
        raise ValueError(f"`batch_size` must be a multiple of the {replicas} devices. Received: {batch_size}")
    if cursor is None:
        allow_uneven_batches(distribution)
        return dataset
    if isinstance(dataset, RecordLoader):
        return SharedLoader(dataset, Processes(dataset, workers, distribution), cursor)
    from keras_dsops.training.processes import ProcessDataset

    return ProcessDataset(dataset, Processes(dataset, workers, distribution), cursor)
