"""Labels and weights are never a 0 that nobody asked for."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dsops
import keras_dsops.catalog.shards
from keras_dsops import Schema, Skip, Tensor, infer_schema, parsed_tfrecords, write_tfrecords
from tests.support.records import example, sequence_example, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Missing from")

MADE_UP = {
    "none": lambda files: None,
    "inferred": infer_schema,
    "of a dataset": lambda files: parsed_tfrecords(files, index=False).schema,
    "spread": lambda files: {**infer_schema(files), "x": tf.io.FixedLenFeature([], tf.int64, -1)},
    "selected": lambda files: Schema(dict(infer_schema(files))).select(["x", "y"]),
}


def write_as_it_is(path, rows):
    """A float64 label stays one, so that it is read as a `Tensor`."""
    is_float64 = getattr(rows[0]["y"], "dtype", None) == "float64"
    return write_tfrecords(path, rows, float_dtype="float64" if is_float64 else None)


def labels(files, features=None, **keywords):
    dataset = parsed_tfrecords(files, features, label="y", shuffle=False, batch_size=10_000, **keywords)
    return next(iter(dataset))[1].numpy().tolist()


def advised(warning, dataset):
    """The `features` that a warning tells the user to pass."""
    [text] = re.findall(r"`features=(.*?)`", str(warning.message))
    return eval(text, {"tf": tf, "keras_dsops": keras_dsops, "dataset": dataset})


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(keras_dsops.catalog.shards, "EXACT_COUNT_BYTES", 1000)


@pytest.mark.parametrize("schema_of", MADE_UP.values(), ids=MADE_UP)
@pytest.mark.parametrize("value", [7.0, b"cat", [1.0, 2.0], np.int32(7), np.ones(2), np.ones(2, "int8")], ids=repr)
def test_a_made_up_default_fills_no_label_or_weight(tmp_path, schema_of, value):
    [file] = write_as_it_is(tmp_path, [{"x": 1, "y": value}, {"x": 2}])
    features = schema_of(file)
    for selectors in ({"label": "y"}, {"label": "x", "sample_weight": "y"}):
        with pytest.raises(ValueError, match=r"tfrecord', record 1 .*'y'.*missing"):
            parsed_tfrecords(file, features, inputs="x", **selectors)
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert labels(file, features, on_error=Skip(1)) == [np.array(value).tolist()]


@pytest.mark.parametrize("schema_of", MADE_UP.values(), ids=MADE_UP)
@pytest.mark.parametrize("has_schema_file", [True, False])
def test_a_label_that_is_missing_beyond_the_sample(tmp_path, small_sample, schema_of, has_schema_file):
    write_tfrecords(tmp_path, [{"x": n, "y": None if n == 2999 else 1.0} for n in range(3000)])
    for index in tmp_path.glob("_keras_dsops/*"):
        index.unlink()
    if not has_schema_file:
        (tmp_path / "_data.schema.json").unlink()
    dataset = parsed_tfrecords(tmp_path, schema_of(tmp_path), label="y", batch_size=500, index=False)
    with pytest.raises(tf.errors.OpError, match=r"record 2999 .*'y'.*missing"):
        list(dataset)


def test_a_default_that_the_user_wrote_fills_in_silence(tmp_path):
    file = write(tmp_path / "a", [{"x": 1, "y": 7}, {"x": 2}])
    inferred = infer_schema(file)
    for spec in (tf.io.FixedLenFeature([], tf.int64, 0), inferred["y"]._replace(default_value=0)):
        assert labels(file, Schema({**inferred, "y": spec})) == [7, 0]
    assert labels(file, {**inferred, "y": Tensor("int8", default_value=0)}) == [7, 0]
    saved = Schema({**inferred, "y": tf.io.FixedLenFeature([], tf.int64, -1)}).to_json()
    assert labels(file, Schema.from_json(saved)) == [7, -1]


@pytest.mark.parametrize("value", [7, b"cat", np.float64(7), [1.0, 2.0]], ids=repr)
def test_a_loaded_zero_warns_when_it_fills(tmp_path, value):
    gaps = write_as_it_is(tmp_path / "gaps", [{"x": 1, "y": value}, {"x": 2}, {"x": 3}])
    loaded = Schema.from_json(infer_schema(gaps).to_json())
    for features in (loaded, {**loaded}):
        with pytest.warns(UserWarning, match="'y' is missing from 2 of 3 records") as caught:
            dataset = parsed_tfrecords(gaps, features, label="y")
    assert labels(gaps, advised(caught[0], dataset))[0] == value
    assert labels(write_as_it_is(tmp_path / "whole", [{"x": 1, "y": value}]), loaded) == [value]


def test_a_loaded_zero_warns_when_it_fills_beyond_the_sample(tmp_path, small_sample):
    file = write(tmp_path / "a", [{"x": n, "y": None if n == 2999 else 1.0} for n in range(3000)])
    dataset = parsed_tfrecords(
        file, Schema.from_json(infer_schema(file).to_json()), label="y", batch_size=500, index=False
    )
    with pytest.warns(UserWarning, match=r"'y' missing from some records of .*\(1 so far\)"):
        list(dataset)


def test_the_schema_is_kept_for_positions_and_for_serving(tmp_path):
    schema = infer_schema(write(tmp_path / "a", [{"x": 1, "y": 7}, {"x": 2}]))
    dataset = parsed_tfrecords(write(tmp_path / "b", [{"x": 1, "y": 7}]), schema, label="y")
    assert dataset.schema == schema
    assert keras_dsops.layers.ParseExample(dataset.schema)(tf.constant([example({"x": 5})]))["x"] == [5]


def plain_lists(path):
    return write(path / "a", [{"x": 1, "y": [3]}, {"x": 2, "y": [0, 2]}, {"x": 3}])


def feature_lists(path):
    rows = [{"y": [3]}, {"y": [0, 2]}, {}]
    return write(path / "a", [sequence_example({"x": 1}, lists) for lists in rows])


def byte_lists(path):
    return write_tfrecords(path, [{"x": 1, "y": y and np.array(y, "uint8")} for y in ([3], [0, 2], None)])


@pytest.mark.parametrize("make", [plain_lists, feature_lists, byte_lists])
@pytest.mark.parametrize(
    "schema_of", [lambda _: None, infer_schema, lambda files: Schema.from_json(infer_schema(files).to_json())]
)
def test_padding_with_class_zero_warns_with_a_fix_that_works(tmp_path, make, schema_of):
    files = make(tmp_path)
    with pytest.warns(UserWarning, match=r"'y' is a list.*missing from 1 of 3.*ignore_class=-1") as caught:
        dataset = parsed_tfrecords(files, schema_of(files), label="y", shuffle=False)
    assert next(iter(dataset))[1].numpy().tolist() == [[3, 0], [0, 2], [0, 0]]
    fixed = labels(files, advised(caught[0], dataset))
    assert fixed == [[3, -1], [0, 2], [-1, -1]]
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1, reduction=None)
    assert np.count_nonzero(loss(np.array(fixed), np.full((3, 2, 4), 0.25, "float32"))) == 3
    caught[0].message = str(caught[0].message).replace("default_value=-1", "default_value=0")
    assert labels(files, advised(caught[0], dataset)) == [[3, 0], [0, 2], [0, 0]]


def test_only_padding_that_can_happen_is_warned_of(tmp_path):
    spec = {"x": tf.io.FixedLenFeature([], tf.int64), "y": tf.io.FixedLenSequenceFeature([], tf.int64, True)}
    assert labels(write(tmp_path / "a", [{"x": [1], "y": [1, 2]}] * 2), spec) == [[1, 2], [1, 2]]
    assert labels(write(tmp_path / "b", [{"x": [1, 2], "y": 1}, {"x": [1], "y": 1}])) == [1, 1]
    with pytest.warns(UserWarning, match="'y' is a list"):
        labels(write(tmp_path / "c", [{"x": 1, "y": [1, 2]}, {"x": 1, "y": [1]}]), spec)


def test_padding_beyond_the_sample_is_warned_of(tmp_path, small_sample):
    file = write(tmp_path / "a", [{"x": n, "y": [1] if n == 2999 else [1, 2]} for n in range(3000)])
    with pytest.warns(UserWarning, match="'y' is a list"):
        parsed_tfrecords(
            file, {"y": tf.io.FixedLenSequenceFeature([], tf.int64, True)}, inputs="x", label="y", index=False
        )
