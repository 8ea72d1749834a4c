"""Small agreements among the workers of a strategy. Every worker must make the same calls."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import differences
from keras_dsops.plan.window import WHOLE, Share


class Workers:
    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self._strategy: Any = strategy
        self.share = WHOLE
        if strategy is not None and strategy.num_replicas_in_sync > 1:
            own: list[int] = []
            strategy.experimental_distribute_values_from_function(
                lambda context: own.append(context.replica_id_in_sync_group)
            )
            self.share = Share(min(own), max(own) + 1, strategy.num_replicas_in_sync)
        self.is_chief = self.share.first == 0
        self.is_alone = self.share.stop - self.share.first == self.share.replicas

    def _gather(self, values: list[int]) -> np.ndarray:
        return self._gather_rows(tf.constant(values, tf.int32)).numpy()

    @functools.cached_property
    def _gather_rows(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Traced once. Called eagerly, a strategy's `gather` traces a new function each time."""
        strategy = self._strategy

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
        def gather(row: tf.Tensor) -> tf.Tensor:
            return strategy.gather(strategy.experimental_distribute_values_from_function(lambda _: row), 0)

        return gather

    def any(self, *flags: bool) -> list[bool]:
        if self.is_alone:
            return list(flags)
        return [bool(column.any()) for column in self._gather(list(map(int, flags))).reshape(-1, len(flags)).T]

    def exchange(self, value: Any) -> list[Any]:
        """Every replica's JSON value, the chief's first."""
        if self.is_alone:
            return [value]
        lines = bytes(self._gather(list(json.dumps(value).encode() + b"\n")).tolist())
        return [json.loads(line) for line in lines.splitlines()]

    def agree(self, facts: dict[str, Any], fix: str) -> None:
        """Fails on all workers if any differs, where carrying on would hang."""
        first, *others = self.exchange(facts)
        for other in others:
            if changes := differences(first, other, "on one is", "on another"):
                raise ValueError(f"The workers disagree: {changes}. {fix}")
