"""Checks of `augment` that hold on every backend."""

import functools

import keras
import numpy as np

from keras_dsops import ClassLabel, Image, parsed_tfrecords
from tests.support.records import shards
from tests.support.shapes import FILL, IDS, assert_aligned, drawing, image_group, png

layers = keras.layers
SHADES = np.array([0, 100, 200])


def shades(count=12):
    """Each image has one shade, which is its class."""
    return shards(
        [count], make=lambda n: {"id": n, "image": png(np.full((32, 32, 3), SHADES[n % 3], np.uint8)), "y": n % 3}
    )


def assert_labels_are_blended(layer, opened=parsed_tfrecords):
    features = {"image": Image(), "y": ClassLabel(range(3), one_hot=True)}
    dataset = opened(shades(), features=features, inputs="image", label="y", augment=layer, seed=0)
    epochs = [next(dataset.as_numpy_iterator()) for _ in range(2)]
    for images, labels in epochs:
        assert images.dtype == np.uint8 and labels.max(1).min() < 0.95
        np.testing.assert_allclose(
            images.mean((1, 2, 3)), labels @ SHADES, atol=0.51 if isinstance(layer, layers.MixUp) else 13
        )
    assert sorted(epochs[0][1].max(1)) != sorted(epochs[1][1].max(1))


@functools.cache
def _drawings_and_their_plain_batches():
    files = shards([12], make=lambda number: drawing(number, (56, 80)))
    return files, list(parsed_tfrecords(files, image_group(Image()), seed=0, batch_size=2).as_numpy_iterator())


def assert_groups_are_moved(augment, **keywords):
    files, plain = _drawings_and_their_plain_batches()
    dataset = parsed_tfrecords(files, image_group(Image()), augment=augment, seed=0, batch_size=2)
    batches = list(dataset.as_numpy_iterator())
    keywords["brightest_margin"] = 127  # A layer blends the image into its margins, but not the mask.
    assert sum(assert_aligned(batch, dataset.class_names, **keywords) for batch in batches) > 5
    assert any(not np.array_equal(one["mask"], other["mask"]) for one, other in zip(batches, plain, strict=True))


def assert_rand_augment_keeps_boxes_on_masks():
    files = shards([40], make=lambda number: drawing(number * 4, (56, 80)))
    layer = layers.RandAugment(num_ops=2, factor=0.25)
    for inner in (layer.random_shear, layer.random_translation, layer.random_rotation):
        inner.fill_mode = "constant"
    dataset = parsed_tfrecords(
        files,
        image_group(Image()),
        inputs="image",
        label={"m": "mask", "b": "boxes"},
        augment=layer,
        batch_size=2,
        seed=0,
    )
    for _, y in dataset.as_numpy_iterator():
        for mask, boxes, labels in zip(
            y["m"][..., 0], y["b"]["boxes"] * [56, 80, 56, 80], y["b"]["labels"], strict=True
        ):
            assert set(np.unique(mask)) <= {0, FILL, *IDS}
            for box, label in zip(boxes[labels >= 0], labels[labels >= 0], strict=True):
                places = np.argwhere(mask == IDS[["red", "green", "blue"].index(dataset.class_names[label])])
                assert np.all(places >= box[:2] - 3) and np.all(places <= box[2:] + 3)
