"""Control over the Keras layers that a user's function calls, wherever it keeps them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.layers.layer import CallContext

_CONTEXT = "current_call_ctx"


@contextlib.contextmanager
def layers_in_inference_mode() -> Iterator[None]:
    """Layers behave as they do inside a model that was called with `training=False`."""
    earlier, context = global_state.get_global_attribute(_CONTEXT), CallContext(entry_layer=None)
    context.set_value("training", False)
    global_state.set_global_attribute(_CONTEXT, context)
    try:
        yield
    finally:
        global_state.set_global_attribute(_CONTEXT, earlier)


class SeededLayers(keras.StatelessScope):
    """In this scope, random layers draw from `seed`, two int64s, and not from the state in their variables."""

    def __init__(self, seed: tf.Tensor) -> None:
        super().__init__()
        self._seed = seed
        self.changes_other_variables = False

    def get_current_value(self, variable: Any) -> Any:
        if _is_random_state(variable) and id(variable) not in self.state_mapping:
            own_seed = tf.random.fold_in(self._seed, len(self.state_mapping), alg="philox")
            state = tf.random.stateless_uniform([2], own_seed, 0, 2**30, tf.int64, alg="philox")
            self.add_update((variable, tf.cast(state, variable.dtype)))
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.changes_other_variables |= not _is_random_state(update[0])
        super().add_update(update)


def _is_random_state(variable: Any) -> bool:
    return variable.name == "seed_generator_state"


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """Itself, and the layers that it is made of."""
    return layer._flatten_layers()
