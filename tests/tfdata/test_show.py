"""`show`, `describe`, and tables in a notebook."""

import contextlib
import io

import keras
import matplotlib
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from matplotlib import pyplot

from keras_dsops import ClassLabel, Image, mix, parsed_tfrecords, write_tfrecords
from tests.support.augmenting import shades
from tests.support.records import shards, write
from tests.support.shapes import drawing, image_group

matplotlib.use("agg")


def drawn(dataset, rows=12):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        dataset.show(rows)
    assert "no screen" in output.getvalue()
    figure = pyplot.gcf()
    pyplot.close(figure)
    return figure.axes


def test_images_are_those_of_the_first_batch_with_their_classes(tmp_path):
    features = {"image": Image(), "y": ClassLabel(["$_{", "grey", "é"], one_hot=True)}
    options = {"inputs": "image", "label": "y", "augment": keras.layers.MixUp(2), "seed": 0}
    dataset = parsed_tfrecords(shades(), features, **options)
    axes = drawn(dataset, 7)
    dataset.show(path=tmp_path / "batch.png")
    assert PIL.Image.open(tmp_path / "batch.png").width > 500 and not pyplot.get_fignums()
    images, labels = next(dataset.as_numpy_iterator())
    assert len(axes) == 12 and not axes[7].get_title()
    for own, image, label in zip(axes[:7], images, labels, strict=False):
        assert np.array_equal(own.images[0].get_array(), image)
        assert own.get_title().startswith(dataset.class_names[label.argmax()])


def test_masks_and_boxes_lie_on_their_images():
    selectors = {"inputs": "image", "label": {"mask": "mask", "boxes": "boxes"}, "transform": lambda x: x / 255}
    dataset = parsed_tfrecords(
        shards([3], make=drawing), image_group(Image((40, 60), random_flip=True), format="xywh"), **selectors
    )
    axes, (images, y) = drawn(dataset), next(dataset.as_numpy_iterator())
    for row, (plain, masked) in enumerate(zip(axes[::2], axes[1::2], strict=True)):
        is_real, shown = y["boxes"]["labels"][row] >= 0, plain.images[0].get_array()
        np.testing.assert_allclose(shown, images[row] * 255, atol=1)
        assert np.array_equal((masked.images[0].get_array() != shown).any(-1), y["mask"][row, ..., 0] > 0)
        found = [[box.get_x() + 0.5, box.get_y() + 0.5, box.get_width(), box.get_height()] for box in plain.patches]
        np.testing.assert_allclose(np.reshape(found, (-1, 4)), y["boxes"]["boxes"][row][is_real], atol=1e-3)
        assert [text.get_text() for text in plain.texts] == [
            dataset.class_names[n] for n in y["boxes"]["labels"][row][is_real]
        ]


def test_raw_pixels_of_one_record(tmp_path):
    write_tfrecords(tmp_path, {"pixels": np.full((1, 8, 8), 200, "uint8"), "digit": [7]})
    [axes] = drawn(parsed_tfrecords(tmp_path, label="digit"))
    assert axes.get_title() == "7" and np.all(axes.images[0].get_array() == 200)


def test_other_data_is_a_table(tmp_path, capsys):
    rows = [{"a": 0.5, "b": n, "text": b"\x1b[2J", "list": list(range(9)), "kind": b"xy"[n:]} for n in range(2)]
    options = {"inputs": {"pair": ["a", "b"], "text": "text", "list": "list"}, "label": "kind", "shuffle": False}
    dataset = parsed_tfrecords(write(tmp_path / "a", rows), {"kind": ClassLabel()}, **options)
    dataset.show()
    header, _, second = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["a", "b", "text", "list", "kind", "(label)"]
    assert " ".join(second) == "0.5 1 \\x1b[2J 0, 1, 2, 3, 4, 5, ... (shape [9]) y"
    mix([dataset], [1]).show(5)
    assert len(capsys.readouterr().out.splitlines()) == 6 and dataset.get_position()["epoch"] == 0
    with pytest.raises(ValueError, match="no image"):
        dataset.show(path=tmp_path / "a.png")


def test_a_label_gets_no_names_but_its_own(tmp_path, capsys):
    file, features = write(tmp_path / "a", [{"city": b"Oslo", "y": 0}]), {"city": ClassLabel()}
    parsed_tfrecords(file, features, label="y").show()
    parsed_tfrecords(file, features, inputs="y", label="city", label_transform=lambda y: y * 2).show()
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1::2]] == [["Oslo", "0"], ["0", "0"]]


def test_notebooks_get_tables_with_text_escaped(tmp_path):
    dataset = parsed_tfrecords(write(tmp_path / "<i>" / "a", [{"<script>&": 1}]))
    for html in (dataset._repr_html_(), dataset.schema._repr_html_()):
        assert "&lt;script&gt;&amp;</td>" in html and "<script" not in html and "<i>" not in html


def test_describe_lists_what_changes_batches():
    def scaled(x):
        return x / 255

    features, augment = (
        {"image": Image(8, random_crop=0.3, random_flip=True)},
        [keras.layers.RandomInvert(), keras.layers.MixUp()],
    )
    options = {"inputs": "image", "label": "y", "transform": scaled, "label_transform": lambda y: tf.one_hot(y, 3)}
    train, test = parsed_tfrecords(shades(), features, augment=augment, validation_split=0.3, subset="both", **options)
    steps = "at random: 'image' is cropped to 30% or more, flipped\nlabel_transform: a lambda\n"
    assert f"{steps}augment: RandomInvert, then MixUp\ntransform: scaled\n" in train.describe()
    assert "transform: scaled" in test.describe() and "augment" not in test.describe()
