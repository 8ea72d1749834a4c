"""What a model's code shows of how it will be scored."""

from collections.abc import Sequence

import keras

from keras_dsops.internals.layers import layers_within


def has_own_steps(model: keras.Model, names: Sequence[str] = ("train_step", "test_step", "compute_loss")) -> bool:
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in names)


def makes_masks(model: keras.Model) -> bool:
    layers = layers_within(model)
    return any(isinstance(each, keras.layers.Masking) or getattr(each, "mask_zero", False) for each in layers)


def has_summed_loss(model: keras.Model) -> bool:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return bool(losses) and all(getattr(loss, "reduction", "mean") in ("sum", "none", None) for loss in losses)


def moving_statistics(model: keras.Model) -> list[keras.Variable]:
    return [
        variable for variable in model.non_trainable_variables if variable.name in ("moving_mean", "moving_variance")
    ]
