"""`augment`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import ClassLabel, Image, Mask, Tensor, export, mix, parsed_tfrecords
from keras_dsops.callbacks import Resume
from tests.support.augmenting import (
    SHADES,
    assert_groups_are_moved,
    assert_labels_are_blended,
    assert_rand_augment_keeps_boxes_on_masks,
    shades,
)
from tests.support.models import needs_newest_keras
from tests.support.records import example, shards
from tests.support.shapes import drawing, image_group

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
layers = keras.layers


@pytest.mark.parametrize("kind", ["CutMix", pytest.param("Mosaic", marks=needs_newest_keras)])
def test_labels_follow_the_area_that_is_pasted(kind):
    assert_labels_are_blended(getattr(layers, kind)())


@needs_newest_keras
def test_mosaic_joins_boxes():
    files, features = shards([8], make=lambda n: drawing(n * 4, (56, 80))), image_group(Image(), max_boxes=3)
    dataset = parsed_tfrecords(
        files, features, inputs={name: name for name in ("image", "boxes")}, augment=layers.Mosaic()
    )
    [batch] = dataset.as_numpy_iterator()
    assert dataset.element_spec["boxes"]["boxes"].shape == [None, 12, 4]
    for image, boxes, labels in zip(batch["image"], *map(batch["boxes"].get, ("boxes", "labels")), strict=True):
        painted = np.zeros_like(image)
        for box, label in zip(boxes[labels >= 0], labels[labels >= 0], strict=True):
            top, left, bottom, right = np.round(box * [56, 80, 56, 80]).astype(int)
            painted[top:bottom, left:right, ["red", "green", "blue"].index(dataset.class_names[label])] = 255
        assert np.mean(painted != image) < 0.01 < np.mean(image > 0)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: layers.RandomFlip(bounding_box_format="rel_yxyx"), {}),
        (lambda: [layers.RandomTranslation(0.3, 0.3, "constant"), layers.RandomBrightness(0.0)], {}),
        (lambda: layers.Pipeline([layers.RandomCrop(48, 40), layers.RandomFlip("horizontal")]), {}),
        (lambda: layers.RandomZoom((-0.4, 0.4), fill_mode="constant"), {}),
        (lambda: layers.RandomRotation(0.2, "constant"), {"has_tight_boxes": False}),
        (lambda: layers.RandomShear(0.3, 0.3, fill_mode="constant"), {"has_tight_boxes": False}),
        (lambda: layers.RandomPerspective(scale=0.3), {"has_tight_boxes": False}),
    ],
    ids=["flip", "translation", "crop", "zoom", "rotation", "shear", "perspective"],
)
def test_layers_move_masks_and_boxes_with_images(make, keywords):
    assert_groups_are_moved(make(), slack=2, **keywords)


def test_rand_augment():
    assert_rand_augment_keeps_boxes_on_masks()


def test_cut_mix_moves_masks():
    files, features = shards([8], make=lambda n: drawing(n, (32, 32))), {"image": Image(), "mask": Mask("image")}
    options = {"label": "mask", "augment": layers.CutMix(), "label_transform": lambda y: y > 0}
    [(x, is_shape)] = parsed_tfrecords(files, features, **options).as_numpy_iterator()
    assert np.array_equal(x["image"].max(-1, keepdims=True) > 0, is_shape)


def noisy(batch, seed):
    x, y = batch
    return tf.cast(x, tf.float32) + tf.random.stateless_uniform(tf.shape(x), seed) / 2, y


def test_a_function_follows_seed_epoch_and_step():
    def opened(**keywords):
        options = {
            "inputs": "id",
            "label": "y",
            "batch_size": 4,
            "augment": noisy,
            "seed": 0,
            "transform": lambda x: x % 1,
        }
        return parsed_tfrecords(files, **options | keywords)

    def draws(dataset):
        return [tuple(x.numpy().round(4)) for x, _ in dataset]

    files = shades()
    dataset = opened(shuffle=False, training=True)
    one, two = draws(dataset), draws(dataset)
    assert len({*one, *two, *draws(opened(seed=1))}) == 9 and draws(opened(shuffle=False, training=True)) == one
    dataset.set_position(dataset.get_position() | {"epoch": 1, "step": 2})
    assert draws(dataset) == two[2:]
    assert not np.any(draws(opened(validation_split=0.34, subset="validation"))[0])
    assert not np.any(draws(opened(shuffle=False)))
    mixed = np.concatenate(draws(mix([opened(), opened()], [1, 1])))
    assert len(set(mixed)) > 20


def test_labels_may_be_encoded_first_and_images_be_raw():
    def row(n):
        return {"pixels": np.full((4, 4, 1), SHADES[n % 3], np.uint8).tobytes(), "y": n % 3}

    options = {
        "label": "y",
        "label_transform": lambda y: tf.one_hot(y, 3),
        "augment": layers.MixUp(2),
        "remainder": "pad",
    }
    [(x, y, w)] = parsed_tfrecords(shards([9], make=row), {"pixels": Tensor("uint8", (4, 4, 1))}, **options)
    assert tf.reduce_sum(w) == 9 and np.min(np.max(y, 1)) < 0.9
    np.testing.assert_allclose(np.mean(x["pixels"], (1, 2, 3)), y.numpy() @ SHADES, atol=0.51)


@pytest.mark.parametrize(
    ("features", "keywords", "message"),
    [
        ({"image": Image(8)}, {"label": "id", "augment": layers.MixUp()}, r"ClassLabel\(one_hot=True\)"),
        (
            image_group(Image(8)),
            {"inputs": "image", "label": "mask", "augment": layers.MixUp()},
            "a mask cannot follow",
        ),
        (
            image_group(Image(8)),
            {"inputs": "image", "label": "boxes", "augment": layers.CutMix()},
            "boxes cannot follow",
        ),
        ({"image": Image(8), "twice": Image(8)}, {"augment": layers.RandomFlip()}, "found 'image', 'twice'"),
        (None, {"inputs": "id", "augment": layers.RandomFlip()}, "found none"),
        ({"image": Image(8)}, {"augment": lambda x, y: (x, y)}, "as in `x, y = batch`"),
        ({"image": Image(8)}, {"augment": layers.Rescaling(1)}, "belongs in `transform`"),
        ({"image": Image(8)}, {"augment": layers.RandomFlip}, "must be a Keras image layer"),
        ({"image": Image(8)}, {"label": "id", "augment": lambda batch, seed: batch[0]}, "must return them all"),
    ],
)
def test_mistakes(features, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parsed_tfrecords(shards([4], make=drawing), features, **keywords)


def test_beside_evaluate_export_and_resume(tmp_path):
    def opened(augment):
        features = {"image": Image(), "y": ClassLabel()}
        return parsed_tfrecords(shades(), features, inputs="image", label="y", augment=augment)

    train = opened(layers.RandomInvert(1.0))
    model = keras.Sequential([train.keras_inputs(), layers.Rescaling(1), layers.GlobalAveragePooling2D()])
    model.add(layers.Dense(3, kernel_initializer="identity", trainable=False))
    model.add(layers.Dense(3, kernel_initializer="identity"))
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    model.fit(train, callbacks=[Resume(tmp_path / "exact", train)], verbose=0)
    assert model.evaluate(train, verbose=0) == pytest.approx(model.evaluate(opened(None), verbose=0))
    export(model, tmp_path / "served", train)
    served = tf.saved_model.load(tmp_path / "served")
    black = tf.io.encode_png(np.zeros((32, 32, 3), np.uint8)).numpy()
    assert not served.serve([example({"image": black})]).numpy().any()
