"""Pictures and their labels, from every source."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import ClassLabel, DataError, Image, Tensor, parsed_tfrecords
from tests.support.augmenting import assert_labels_are_blended
from tests.support.bombs import filled
from tests.support.modes import every_mode, open_in
from tests.support.pictures import bmp, encoded, gif, gif_frame
from tests.support.records import shards, write_shards
from tests.support.samples import picture
from tests.support.shapes import NAMES, assert_aligned, drawing, image_group


def moved_drawings(opened):
    features = image_group(Image(48, resize="pad", random_crop=0.4, random_flip=True, prescale=64))
    options = {"features": features | {"kinds": ClassLabel(NAMES)}, "shuffle": False, "training": True, "seed": 0}
    [batch] = opened(shards([7, 5], make=drawing), **options).as_numpy_iterator()
    return batch


@pytest.fixture(scope="module")
def by_default(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_DSOPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        return moved_drawings(parsed_tfrecords)


@every_mode
def test_image_groups_are_those_of_the_default_source(mode, by_default):
    found, expected = moved_drawings(functools.partial(open_in, mode)), dict(by_default)
    assert assert_aligned(found, ClassLabel(NAMES).names, slack=2.5) > 5
    for name in ("image", "twice"):
        np.testing.assert_allclose(found.pop(name).astype(int), expected.pop(name), atol=2 * (mode == "cached"))
    tf.nest.map_structure(np.testing.assert_array_equal, found, expected)


@every_mode
def test_every_source_decodes_palettes_and_filled_tensors(mode):
    pictures = [bmp(np.zeros((2, 2)), 8, np.array([[200, 40, 10]])), gif((2, 2), gif_frame((2, 2)))]
    files = shards([2], make=lambda n: {"image": pictures[n], "tensor": filled([3])})
    [batch] = open_in(mode, files, features={"image": Image(), "tensor": Tensor("float32", (None,))})
    assert batch["image"].numpy().reshape(-1, 3).tolist() == [[200, 40, 10]] * 8
    assert batch["tensor"].numpy().tolist() == [[1, 1, 1]] * 2


@every_mode
def test_mix_up_blends_labels_with_images_anew_each_epoch(mode):
    assert_labels_are_blended(keras.layers.MixUp(alpha=2), functools.partial(open_in, mode))


@every_mode
@pytest.mark.parametrize("image", [Image(4), Image(4, random_crop=0.5)], ids=["plain", "cropped"])
@pytest.mark.filterwarnings("ignore:.*so the cache keeps it encoded")
def test_every_source_names_the_record(tmp_path, mode, image):
    good = encoded(picture(4, 4), "JPEG")
    files = write_shards(
        tmp_path, [7, 13], ["", "GZIP"], lambda n: {"id": n, "value": good[: 200 if n == 12 else None]}
    )
    with pytest.raises((DataError, tf.errors.OpError), match=r"00001-of-00002., record 5 at byte .*cannot be decoded"):
        list(open_in(mode, files, features={"value": image}, label="id"))
