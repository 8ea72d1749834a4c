"""`augment`: the one stage of a user's whose randomness follows the seed, the epoch and the step."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.layers import SeededLayers, layers_within
from keras_dsops.loader.selectors import Selectors, names_in
from keras_dsops.messages import warn
from keras_dsops.ops import internals, stages
from keras_dsops.ops.python_calls import calls_python
from keras_dsops.schema.feature import Feature
from keras_dsops.tfdata.decoding.image_groups import ImageGroup
from keras_dsops.tfdata.image_layers import MIXING, MOVING, ImageLayers
from keras_dsops.tfdata.transform import Transform, can_be_sent, has_state

_SEED = tf.TensorSpec([2], tf.int64)


def check_augment(augment: object) -> None:
    layers = augment if isinstance(augment, list | tuple) else ()
    is_function = callable(augment) and not isinstance(augment, type)
    if not (augment is None or is_function or (layers and all(isinstance(layer, keras.Layer) for layer in layers))):
        raise TypeError(
            "`augment` must be a Keras image layer, a list of those, or a function of `(batch, seed)`. "
            f"Received: {augment!r}"
        )
    if inspect.isfunction(augment):
        names = list(inspect.signature(augment).parameters)
        takes_any = bool(augment.__code__.co_flags & inspect.CO_VARARGS)
        if not takes_any and (len(names) < 2 or names[1] in ("y", "label", "labels", "target", "mask")):
            raise TypeError(
                f"`augment` is called with `(batch, seed)`, but this function takes `({', '.join(names)})`. Unpack "
                "the batch in it, as in `x, y = batch`, and draw from the seed with `tf.random.stateless_*`."
            )


def warn_of_augmenting_in_transform(
    transform: object, selectors: Selectors, image_groups: Sequence[ImageGroup]
) -> None:
    """`transform` gets only `x`, so a layer there leaves labels, masks and boxes behind."""
    labels = names_in(selectors.label, "label")
    has_pictures = any(
        name in image_group.names and len(image_group.names) > 1 for name in labels for image_group in image_groups
    )
    kinds = MIXING + MOVING if has_pictures else MIXING if labels else ()
    layers = layers_within(transform) if isinstance(transform, keras.Layer) else []
    if found := [layer for layer in layers if isinstance(layer, kinds)]:
        warn(f"In `transform`, `{type(found[0]).__name__}` changes images but not their labels. Pass it as `augment`.")


class Augment:
    """`first` is a `label_transform` that runs before it."""

    def __init__(self, given: Any, selectors: Selectors, features: Sequence[Feature], first: Transform | None) -> None:
        layers = [given] if isinstance(given, keras.Layer) else given
        self.given, self.first = given, first
        self._function: Callable[[Any, tf.Tensor], Any] = (
            ImageLayers(layers, selectors, {feature.name: feature for feature in features})
            if isinstance(layers, list | tuple)
            else given
        )
        self.has_state = False  # Known once it has been traced.

    def _of_element(self, element: Any, seed: tf.Tensor) -> Any:
        seed = tf.random.fold_in(seed, 1, alg="philox")  # On a service, `transform` gets the step's seed too.
        # After `(x, y, w)` there may be the marks of real rows.
        batch, marks = (element[:3], element[3:]) if type(element) is tuple else (element, ())
        with SeededLayers(tf.random.fold_in(seed, 2, alg="philox")):
            batch = self.first.of_element(*batch) if self.first else batch
            changed = self._function(batch, seed)
        if type(batch) is not tuple:
            return changed
        if not (isinstance(changed, tuple | list) and len(changed) == len(batch)):
            raise TypeError(
                f"`augment` gets a batch of {len(batch)} parts, such as `(x, y)`, and must return them all."
            )
        return (*changed, *marks)

    def _trace(self, element_spec: Any) -> tuple[Any, Any]:
        with internals.tracing(own_code=False):
            traced, spec = internals.trace(self._of_element, (element_spec, _SEED))
        self.has_state = has_state(traced)
        return traced, spec

    def can_run_on_workers(self, element_spec: Any) -> bool:
        traced, _ = self._trace(element_spec)
        return can_be_sent(traced) and not calls_python(traced.graph.as_graph_def())

    def over(
        self, batches: tf.data.Dataset, seeds: tf.data.Dataset, calls: int, deterministic: bool
    ) -> tf.data.Dataset:
        pairs = tf.data.Dataset.zip(batches, seeds)
        return stages.apply_traced(pairs, *self._trace(batches.element_spec), calls, deterministic, one_thread=False)
