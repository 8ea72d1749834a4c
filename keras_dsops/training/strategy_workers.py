"""The workers of a `tf.distribute` strategy."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.datasets.workers import Workers
from keras_dsops.plan.window import WHOLE, Share


class StrategyWorkers(Workers):
    """Each speaks once for each of its replicas."""

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self.strategy: Any = strategy
        self.share = WHOLE
        if strategy is not None and strategy.num_replicas_in_sync > 1:
            own: list[int] = []
            strategy.experimental_distribute_values_from_function(
                lambda context: own.append(context.replica_id_in_sync_group)
            )
            self.share = Share(min(own), max(own) + 1, strategy.num_replicas_in_sync)
        self.number, self.is_alone = self.share.first, self.share.is_whole

    def _stack(self, row: np.ndarray) -> np.ndarray:
        if self.is_alone:
            return row[None]
        return self._joined(tf.constant(row.astype(np.int32))).numpy().astype(row.dtype).reshape(-1, len(row))

    @functools.cached_property
    def _joined(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Traced once. Called eagerly, a strategy's `gather` traces a new function each time."""
        strategy = self.strategy

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
        def gather(row: tf.Tensor) -> tf.Tensor:
            return strategy.gather(strategy.experimental_distribute_values_from_function(lambda _: row), 0)

        return gather
