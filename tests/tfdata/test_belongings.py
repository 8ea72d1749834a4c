"""What belongs to a picture moves with it, or is refused."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Boxes, ClassLabel, DataError, Image, Mask, Schema, Tensor, export, parsed_tfrecords
from tests.support.augmenting import SHADES
from tests.support.formats import assert_same_epoch
from tests.support.records import example, write, write_shards
from tests.support.shapes import FILL, assert_aligned, drawing, image_group, png

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*so the cache keeps it encoded")
layers = keras.layers
SIZE = (48, 60)


def scene(number):
    """`depth` has the ids of the mask and their negatives, and `bbox` the boxes as TFDS stores them."""
    row = drawing(number, SIZE)
    ids = tf.io.decode_png(row["mask"]).numpy().astype(np.float32)
    sides = [row[f"box/{side}"] for side in ("ymin", "xmin", "ymax", "xmax")]
    corners = np.stack(sides, 1) if row["kinds"] else None
    return row | {"depth": np.concatenate([ids, -ids], 2), "flat": ids, "bbox": corners, "y": number % 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("scenes"), [12], make=scene)


def first(dataset):
    return next(dataset.as_numpy_iterator())


DEPTH = Tensor("float32", (*SIZE, 2), like="image", default_value=FILL)


@pytest.mark.parametrize(
    "image",
    [
        Image(random_flip=True),
        Image((24, 20), resize="pad", random_crop=0.3, random_aspect=2, random_flip=True),
        Image(31, resize="crop", random_crop=0.5, prescale=48, center_crop=0.5),
    ],
    ids=["flipped", "padded", "prescaled"],
)
def test_a_tensor_and_boxes_in_one_feature_move_as_masks_and_boxes_do(scenes, image):
    features = image_group(image) | {"depth": DEPTH, "tfds": Boxes("bbox", like="image", labels="kinds")}
    opened = functools.partial(parsed_tfrecords, scenes, features, seed=0)
    for training in (True, False):
        x = first(opened(training=training))
        assert np.mean(x["depth"][..., :1] != x["mask"]) < 0.002 and x["depth"].shape[1:] == (*x["mask"].shape[1:3], 2)
        assert np.array_equal(x["depth"][..., 1], np.where(x["depth"][..., 0] == FILL, FILL, -x["depth"][..., 0]))
        tf.nest.map_structure(np.testing.assert_array_equal, x["tfds"], x["boxes"])
        assert assert_aligned(x, ["blue", "green", "red"]) > 4
        assert_same_epoch(
            opened(training=training, format="numpy", cache=True), opened(training=training, cache=training)
        )
    schema = opened(format="numpy").schema
    assert Schema.from_json(schema.to_json()) == schema


@pytest.mark.parametrize("format", ["tf", "numpy"])
@pytest.mark.parametrize("cache", [False, True])
def test_center_crop_applies_only_outside_training(tmp_path, format, cache):
    pixels = np.arange(16 * 24, dtype=np.uint16).reshape(16, 24).astype(np.uint8)
    file = write(tmp_path / "a", [{"image": png(pixels), "y": 1}] * 4)
    features = {"image": Image(8, 1, resize="crop", center_crop=0.5)}
    train, held_out = parsed_tfrecords(
        file, features, inputs="image", label="y", validation_split=0.5, subset="both", format=format, cache=cache
    )
    whole = parsed_tfrecords(file, {"image": Image(8, 1, resize="crop")}, inputs="image", format=format)
    assert np.array_equal(next(iter(held_out))[0][0, ..., 0], pixels[4:12, 8:16])
    assert np.array_equal(next(iter(train))[0][0], next(iter(whole))[0])


def test_two_views_of_one_image(scenes, tmp_path):
    view = Image(16, source="image", random_crop=0.2, random_flip=True)
    opened = functools.partial(parsed_tfrecords, scenes, {"a": view, "b": view}, inputs="a", label="b", seed=0)
    a, b = first(opened(where=lambda f: f.has("kinds")))
    assert (a != b).any((1, 2, 3)).all() and np.array_equal(*first(opened(training=False)))
    assert_same_epoch(opened(format="numpy"), opened())
    with pytest.raises(DataError, match=r"record 1 .*'a'"):
        damaged = write(tmp_path / "a", [scene(0), {"image": scene(0)["image"][:60]}])
        first(parsed_tfrecords(damaged, {"a": view}))
    with pytest.raises(ValueError, match="flipped apart from 'b'"):
        parsed_tfrecords(scenes, {"a": view, "b": Image(32, source="image")}, label="b")


@pytest.mark.parametrize("format", ["tf", "numpy"])
@pytest.mark.parametrize("follower", [Mask(like="image"), Image(like="image"), Tensor("uint8", (20, 30), like="image")])
def test_other_proportions_are_an_error_that_names_the_record(tmp_path, format, follower):
    other = np.zeros((20, 30), np.uint8)
    stored = other.tobytes() if isinstance(follower, Tensor) else png(other)
    sizes = [(20, 30), (41, 60), (30, 20)]
    file = write(tmp_path / "a", [{"image": png(np.zeros(size, np.uint8)), "other": stored} for size in sizes])
    with pytest.raises(DataError, match=r"record 2 .*'other' has other proportions than 'image'"):
        list(parsed_tfrecords(file, {"image": Image(8), "other": follower}, format=format))


@pytest.mark.parametrize(
    ("label", "spec", "fix"),
    [
        ("depth", Tensor("float32", (*SIZE, 2)), r"Tensor\('float32', \(48, 60, 2\), like='image'\)"),
        ("flat", None, r"Tensor\('float32', \(48, 60, 1\), like='image'\)"),
        ("bbox", None, r"Boxes\('bbox', like='image'\)"),
        ("box/xmin", None, r"Boxes\('box', like='image'\)"),
        ("mask", Mask(), "like|Pass it as `augment`"),
    ],
)
def test_what_would_stay_behind_is_refused(scenes, label, spec, fix):
    for image, keywords in [
        (Image(16, random_flip=True), {}),
        (Image(16, resize="crop"), {}),
        (Image(16), {"augment": layers.RandomFlip()}),
        (Image(16), {"transform": layers.RandomFlip()}),
        (Image(16, random_flip=True), {"record_transform": lambda r, *_: {"image": r["image"], label: r[label] + 0}}),
    ]:
        with pytest.raises(ValueError, match=fix):
            features = {"image": image, **({label: spec} if spec else {})}
            parsed_tfrecords(scenes, features, inputs="image", label=label, **keywords)


@pytest.mark.parametrize(
    ("name", "value", "spec", "fix"),
    [
        ("objects", np.zeros((3, 4), "float32"), Tensor("float32", (3, 4)), r"Boxes\('objects'.*of one axis"),
        ("boxes_xyxy", [0.0, 0.0, 1.0, 1.0], None, r"Boxes\('boxes_xyxy'"),
        ("bbox", [1, 2, 8, 9], None, "Leave the image as it is stored"),
        ("x_min", 3, None, "Leave the image as it is stored"),
        ("keypoints_xy", [1.0, 2.0], None, "Leave the image as it is stored"),
        ("instances", np.zeros((3, *SIZE), "int64"), Tensor("int64", (3, *SIZE)), "Leave the image as it is stored"),
        ("weights", png(np.zeros(SIZE, "uint8")), Image(16), "like='image'"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isidentifier() else "",
)
@pytest.mark.parametrize("image", [Image(16, random_flip=True), Image(16, resize="crop"), Image(16, center_crop=0.5)])
def test_other_layouts_and_weights_would_stay_behind_too(tmp_path, image, name, value, spec, fix):
    file = write(tmp_path / "a", [{"image": png(np.zeros(SIZE, "uint8")), name: value, "y": 0}])
    with pytest.raises(ValueError, match=fix):
        features = {"image": image, **({name: spec} if spec else {})}
        parsed_tfrecords(file, features, inputs="image", label="y", sample_weight=name, format="numpy")


def test_a_clip_leaves_depth_behind_but_not_actions(tmp_path):
    row = {"clip": [png(np.zeros(SIZE, "uint8"))] * 2, "depth": np.zeros((2, *SIZE), "float32"), "action": [0.0] * 8}
    features = {"clip": Image(16, random_flip=True), "depth": Tensor("float32", (None, *SIZE))}
    features["action"] = Tensor("float32", (None, 4))
    opened = functools.partial(parsed_tfrecords, write(tmp_path / "a", [row]), features, inputs="clip", format="numpy")
    assert next(iter(opened(label="action")))[1].shape == (1, 2, 4)
    with pytest.raises(ValueError, match=r"'depth' would stay as it is\. Leave the image"):
        opened(label="depth")


def test_images_that_are_cropped_alike_and_counts_of_boxes_are_accepted(tmp_path):
    photo = png(np.zeros(SIZE, "uint8"))
    file = write(tmp_path / "a", [{"small": photo, "large": photo, "num_boxes": 2, "box_office": 1.5}])
    features = {"small": Image(8, resize="crop"), "large": Image(32, resize="crop")}
    labels = {name: name for name in ("large", "num_boxes", "box_office")}
    assert next(iter(parsed_tfrecords(file, features, label=labels, format="numpy")))[1].keys() == labels.keys()


def test_a_function_may_get_a_second_image_unless_it_makes_a_picture_its_label(scenes):
    features, options = {"image": Image(16, random_flip=True), "twice": Image(16)}, {"label": "y", "format": "numpy"}
    opened = functools.partial(parsed_tfrecords, scenes, features, **options)
    assert len(opened(record_transform=lambda r, *_: {"a": r["image"], "b": r["twice"] / 2, "y": r["y"] + 1})) == 1
    with pytest.raises(ValueError, match="flipped apart from 'twice'"):
        opened(record_transform=lambda r, *_: {"a": r["image"], "y": r["twice"] / 2})


def test_a_function_never_gets_a_resized_mask_beside_an_image_of_its_stored_size(scenes):
    with pytest.raises(ValueError, match=r"Mask\(like='image'\)"):
        features = {"image": Image(resize="keep"), "mask": Mask()}
        parsed_tfrecords(scenes, features, record_transform=lambda r, *_: {"x": r["image"], "y": r["mask"]})


def test_what_is_no_part_of_the_picture_is_accepted(scenes):
    for spec in (Tensor("float32", (48 * 60,)), Tensor("float32", (12, 240))):
        parsed_tfrecords(scenes, {"image": Image(16, random_flip=True), "flat": spec}, label="flat", format="numpy")


@pytest.mark.parametrize("argument", ["augment", "transform"])
@pytest.mark.parametrize(
    "make",
    [
        lambda record: record["mask"][:32, :32],
        lambda record: tf.reshape(record["mask"][::4, ::4], [-1]),
        lambda record: record["bbox"],
        lambda record: record["bbox"][:4] * 2,
    ],
    ids=["mask", "flat", "renamed", "box"],
)
def test_layers_refuse_what_record_transform_has_made_of_a_belonging(scenes, argument, make):
    def cropped(record, seed, training):
        return {"x": record["image"][:32, :32], "y": make(record)}

    with pytest.raises(ValueError, match=r"`RandomFlip`.*but 'y' would stay.*ove both in `record_transform`"):
        options = {"record_transform": cropped, "inputs": "x", "label": "y", argument: layers.RandomFlip()}
        parsed_tfrecords(scenes, image_group(Image()), **options)


def test_layers_move_what_record_transform_has_renamed(scenes):
    def renamed(record, seed, training):
        return {"a": record["image"], "b": record["mask"], "c": record["boxes"]}

    options = {"augment": layers.RandomFlip(), "seed": 0}
    x = first(parsed_tfrecords(scenes, image_group(Image()), record_transform=renamed, **options))
    assert (
        assert_aligned({"image": x["a"], "twice": x["a"], "mask": x["b"], "boxes": x["c"]}, ["blue", "green", "red"])
        > 4
    )


def test_layers_move_a_tensor_and_give_margins_the_fill(scenes):
    augment = [layers.RandomFlip(), layers.RandomTranslation(0.3, 0.3, "constant"), layers.RandomInvert((1.0, 1.0))]
    x = first(parsed_tfrecords(scenes, image_group(Image()) | {"depth": DEPTH}, augment=augment, seed=0))
    assert np.array_equal(x["depth"][..., :1], x["mask"]) and np.mean(x["mask"] == FILL) > 0.1
    assert np.mean(x["image"][x["mask"][..., 0] == FILL] == 255) > 0.99


def test_a_box_that_a_layer_removes_keeps_its_slot(scenes):
    opened = functools.partial(parsed_tfrecords, scenes, image_group(Image()), seed=0)
    before, after = (first(opened(augment=each))["boxes"]["labels"] for each in (None, layers.CenterCrop(48, 16)))
    assert np.array_equal(after, np.where(before == 1, 1, -1)) and (before[:, 1:] == 1).any()  # Green is in the middle.


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: [layers.RandomCrop(40, 44), layers.RandomFlip()], (40, 44)),
        (lambda: layers.RandomCrop(64, 120), (64, 120)),
        (lambda: layers.Pipeline([layers.Resizing(96, 64), layers.CenterCrop(80, 80)]), (80, 80)),
    ],
    ids=["crop", "enlarging", "resizing"],
)
def test_layers_give_all_data_one_size(scenes, tmp_path, make, size):
    features, options = image_group(Image()), {"augment": make(), "seed": 0}
    for dataset in parsed_tfrecords(scenes, features, validation_split=0.5, subset="both", **options):
        assert (x := first(dataset))["image"].shape[1:3] == size and assert_aligned(x, dataset.class_names, 2.5) > 1

    dataset = parsed_tfrecords(scenes, features, inputs="image", label="mask", shuffle=False, **options)
    model = keras.Sequential([keras.Input((*size, 3), dtype="uint8"), layers.Identity()])
    export(model, tmp_path, dataset)
    served = tf.saved_model.load(tmp_path).serve([example({"image": scene(n)["image"]}) for n in range(12)])
    assert np.array_equal(served, model.predict(dataset, verbose=0))


@pytest.mark.parametrize(("dtype", "value_range", "top"), [("uint8", (0, 1), 255), ("uint16", (0, 255), 65535)])
def test_a_layer_gets_images_in_its_own_range(tmp_path, dtype, value_range, top):
    file = write(tmp_path / "a", [{"image": png(np.arange(256, dtype=np.uint8).reshape(16, 16))}])
    opened = functools.partial(parsed_tfrecords, file, {"image": Image(dtype=dtype)}, inputs="image")
    assert np.array_equal(first(opened(augment=layers.RandomInvert((1.0, 1.0), value_range))), top - first(opened()))


def test_floats_outside_a_layers_range_are_an_error(scenes):
    augment = layers.RandomBrightness(0.1, value_range=(0, 1))
    with pytest.raises(DataError, match=r"`RandomBrightness` has `value_range=\(0, 1\)`"):
        first(parsed_tfrecords(scenes, {"flat": Tensor("float32", (*SIZE, 1))}, inputs="flat", augment=augment))


def test_an_image_that_is_the_label_is_moved_and_keeps_its_colours(scenes):
    opened = functools.partial(parsed_tfrecords, scenes, image_group(Image()), inputs="image", label="twice", seed=0)
    x, y = first(opened(augment=[layers.RandomInvert((1.0, 1.0)), layers.RandomFlip()]))
    assert np.array_equal(x, 255 - y) and not np.array_equal(y, first(opened())[1])
    with pytest.raises(ValueError, match="`RandAugment` changes images in a way that the label 'twice' cannot follow"):
        opened(augment=layers.RandAugment())


def test_weights_are_blended_as_labels_are_and_padding_rows_keep_none(tmp_path):
    rows = [{"image": png(np.full((8, 8), SHADES[n % 3], np.uint8)), "y": n % 3, "w": n % 3 + 1} for n in range(12)]
    features = {"image": Image(), "y": ClassLabel(one_hot=True)}
    options = {"inputs": "image", "label": "y", "sample_weight": "w", "augment": layers.MixUp(2), "seed": 0}
    _, y, w = first(parsed_tfrecords(file := write(tmp_path / "a", rows), features, **options))
    np.testing.assert_allclose(w, y @ [1, 2, 3], 1e-5)
    _, _, padded = first(parsed_tfrecords(file, features, remainder="pad", **options))
    assert y.max(1).min() < 0.9 and padded[:12].min() >= 1 and np.signbit(padded[12:]).all() and not padded[12:].any()
