"""Checks of `augment` that hold on every backend."""

import keras
import numpy as np

from keras_dsops import ClassLabel, Image, parsed_tfrecords
from tests.support.records import shards
from tests.support.shapes import assert_aligned, drawing, png, scene

layers = keras.layers
SHADES = np.array([0, 100, 200])


def shades(count=12):
    """Each image has one shade, which is its class."""
    return shards(
        [count], make=lambda n: {"id": n, "image": png(np.full((8, 8, 3), SHADES[n % 3], np.uint8)), "y": n % 3}
    )


def assert_labels_are_blended(layer, opened=parsed_tfrecords):
    features = {"image": Image(), "y": ClassLabel(one_hot=True)}
    dataset = opened(shades(), features=features, inputs="image", label="y", augment=layer, seed=0)
    epochs = [next(dataset.as_numpy_iterator()) for _ in range(2)]
    for images, labels in epochs:
        assert images.dtype == np.uint8 and labels.max(1).min() < 0.95
        np.testing.assert_allclose(
            images.mean((1, 2, 3)), labels @ SHADES, atol=0.51 if isinstance(layer, layers.MixUp) else 40
        )
    assert sorted(epochs[0][1].max(1)) != sorted(epochs[1][1].max(1))


def assert_scenes_are_moved(augment, **keywords):
    files = shards([12], make=lambda number: drawing(number, (64, 64)))
    dataset, plain = (
        parsed_tfrecords(files, scene(Image()), augment=each, seed=0, batch_size=2) for each in (augment, None)
    )
    batches = list(dataset.as_numpy_iterator())
    assert sum(assert_aligned(batch, dataset.class_names, **keywords) for batch in batches) > 5
    assert any(not np.array_equal(one["mask"], other["mask"]) for one, other in zip(batches, plain, strict=True))
