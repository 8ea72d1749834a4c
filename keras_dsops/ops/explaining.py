"""A parallel map that can say more about an error than the op that raised it. A graph has no other way to catch one."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops.ops import internals, stages
from keras_dsops.ops.common import require
from keras_dsops.ops.interleave import parallel_interleave


def apply_or_explain(
    dataset: tf.data.Dataset,
    function: Callable[[Any], Any],
    explain: Callable[[Any], tf.Tensor],
    calls: int,
    deterministic: bool,
    one_thread: bool,
) -> tf.data.Dataset:
    """If `function` fails on an element, the error is what `explain` says of that, or if it says "", the first."""
    traced, spec = internals.trace(function, dataset.element_spec)

    def explained(element: Any) -> Any:
        message = tf.reshape(explain(element), [])
        with require(message == "", message):
            return tf.nest.map_structure(tf.identity, element, expand_composites=True)

    def attempts(element: Any) -> tf.data.Dataset:
        one = tf.data.Dataset.from_tensors(element)
        first, second = (
            stages.apply_traced(each, traced, spec, one_thread=one_thread)
            for each in (one, stages.apply(one, explained))
        )
        return first.ignore_errors().concatenate(second).take(1)

    return parallel_interleave(
        dataset, attempts, calls, buffer_output_elements=1, prefetch_input_elements=calls, deterministic=deterministic
    )
