"""A number that a record lacks is never a 0 that nobody asked for."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import DataError, Schema, Skip, Split, export, infer_schema, parsed_tfrecords, write_tfrecords
from keras_dsops.layers import ParseExample
from tests.support.datasets import plain
from tests.support.modes import every_mode, open_in
from tests.support.records import example, sequence_example, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = [
    {"id": 0, "age": 30.0, "rooms": 1, "pair": [1.0, 2.0], "city": b"Bern"},
    {"id": 1, "age": 50.0, "rooms": [], "city": b"Oslo"},
    {"id": 2, "age": None, "rooms": 4, "pair": [3.0, 6.0]},
]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a", ROWS)


def batch_of(dataset):
    [batch] = dataset
    return tf.nest.map_structure(plain, batch)


def read(files, features=None, **keywords):
    return batch_of(parsed_tfrecords(files, features, shuffle=False, **keywords))


@pytest.mark.parametrize("options", [{}, {"index": False}, {"on_error": Skip(9)}], ids=str)
def test_the_error_lists_the_features(file, options):
    for features in (None, infer_schema(file)):
        with pytest.raises(DataError, match=r"lack 'age', 'pair', 'rooms'\..*missing=0.*'age:present'"):
            parsed_tfrecords(file, features, **options)


def test_records_that_where_drops_need_nothing(file):
    assert read(file, inputs="age", where=lambda f: f["id"] < 2) == [30, 50]
    with pytest.raises(DataError, match="lack 'age'"):
        parsed_tfrecords(file, inputs="age", where=lambda f: f["id"] > 0)


@every_mode
def test_a_number_and_which_are_present(file, mode):
    inputs = {"x": ["age", "age:present", "rooms", "rooms:present", "id:present", "id", "pair"], "c": "city:present"}
    assert batch_of(open_in(mode, file, inputs=inputs, missing=-1, shuffle=False)) == {
        "x": [[30, 1, 1, 1, 1, 0, 1, 2], [50, 1, -1, 0, 1, 1, -1, -1], [-1, 0, 4, 1, 1, 2, 3, 6]],
        "c": [1, 1, 0],
    }


def test_presence_alone_needs_no_value(file, tmp_path):
    assert read(file, inputs="age:present") == parsed_tfrecords(file, inputs="id").column("age:present").tolist()
    odd = write(tmp_path / "b", [sequence_example({"v": np.nan}, {"s": [1]}), sequence_example({"v": 0.0}, {})])
    assert read(odd, inputs=["v:present", "s:present"]) == [[0, 1], [1, 0]]
    assert parsed_tfrecords(odd, inputs="s").column("v:present").tolist() == [0, 1]


def test_means_and_a_dict(file):
    assert read(file, inputs=["age", "rooms", "pair"], missing="mean")[1:] == [[50, 2, 2, 4], [40, 4, 3, 6]]
    assert read(file, inputs=["age", "rooms"], missing={"age": "mean", "rooms": 9})[1:] == [[50, 9], [40, 4]]
    assert read(file, inputs="age", missing="mean", where=lambda f: f["id"] > 0) == [50, 50]


def test_both_sides_get_the_mean_of_the_training_side(tmp_path):
    file = write(tmp_path / "a", [{"id": n, "v": float(n**2) if n % 3 else None} for n in range(30)])
    options = {"inputs": "v", "validation_split": Split(0.5, by="id"), "missing": "mean"}
    train, validation = (parsed_tfrecords(file, subset=each, **options) for each in ("training", "validation"))
    mean = np.mean([n**2 for n in train.column("id") if n % 3])
    assert train.schema == validation.schema and train.schema["v"].default_value == pytest.approx(mean)


def test_test_data_the_layer_and_export_use_the_same(file, tmp_path):
    inputs = ["age", "age:present", "id"]
    train, requests = parsed_tfrecords(file, inputs=inputs, missing="mean"), [example({"age": 7.0}), example({"id": 5})]
    loaded, expected = Schema.from_json(train.schema.to_json()), [[7, 1, 1], [40, 0, 5]]
    assert read(write(tmp_path / "test", requests), loaded, inputs=inputs, missing="mean") == expected
    assert plain(ParseExample(loaded.select("age").select("age:present"))(tf.constant(requests))["age:present"]) == [
        1,
        0,
    ]
    export(keras.Sequential([keras.Input((3,)), keras.layers.Identity()]), tmp_path / "served", train)
    assert plain(tf.saved_model.load(tmp_path / "served").serve(requests)) == expected


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_what_the_writer_stored(tmp_path, dtype):
    rows = [{"one": np.ones((), dtype), "grid": np.ones((2, 2), dtype), "list": [1], "longer": [1, 2]}]
    write_tfrecords(tmp_path, [*rows, {"list": [], "longer": []}], float_dtype="float64" if "64" in dtype else None)
    with pytest.raises(DataError, match=r"lack 'grid', 'one'\."):
        parsed_tfrecords(tmp_path)
    last = {name: values[1] for name, values in read(tmp_path, missing=3).items()}
    assert last == {"one": 3, "grid": [[3, 3], [3, 3]], "list": [0], "longer": [0, 0]}


def test_where_sample_and_column(file):
    dataset = parsed_tfrecords(file, inputs="id")
    np.testing.assert_equal(dataset.column("age"), [30, 50, np.nan])
    assert dataset.column("rooms").tolist() == [1, None, 4] and dataset.column("city").tolist() == ["Bern", "Oslo", ""]
    assert parsed_tfrecords(file, inputs="id", missing="mean").column("age").tolist() == [30, 50, 40]
    assert read(file, inputs="id", where=lambda f: f["age"] < 45) == [0]
    assert read(file, inputs="id", where=lambda f: f["age"] < 45, missing="mean") == [0, 2]
    assert read(file, inputs="id", where=lambda f: f.has("rooms") & (f["rooms"] < 3)) == [0]
    with pytest.raises(DataError, match="`sample` looks up 'rooms'"):
        parsed_tfrecords(file, inputs="id", sample=lambda f: f["rooms"])


def test_adapting_leaves_out_what_was_filled(file):
    dataset = parsed_tfrecords(file, inputs={"age": "age", "rooms": "rooms"}, missing=-9)
    scaling = dataset.adapt(keras.layers.Normalization(), ["age", "rooms", "age:present"])
    np.testing.assert_allclose([scaling.mean[0], scaling.variance[0]], [[40, 2.5, 2 / 3], [100, 2.25, 2 / 9]], 1e-6)
    assert sorted(dataset.adapt(keras.layers.IntegerLookup(), "rooms").get_vocabulary()) == [-1, 1, 4]
    space = dataset.adapt(keras.utils.FeatureSpace({"age": "float_normalized", "rooms": "integer_categorical"}))
    assert plain(space({"age": [50.0], "rooms": [-9]})) == [[1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"missing": "median"}, "must be"),
        ({"missing": {"agee": 0}}, "Did you mean 'age'"),
        ({"missing": {"city": 0}}, "input numbers"),
        ({"missing": {"age": 0}, "label": "age"}, "input numbers"),
        ({"missing": 0, "label": "age"}, "record 2 .*'age'"),
        ({"missing": 0.5}, "'rooms' holds int64"),
        ({"missing": "mean", "index": False}, "need an index"),
        ({"missing": "mean", "inputs": "age", "where": lambda f: f["id"] == 2}, "no mean"),
    ],
)
def test_mistakes(file, keywords, message):
    with pytest.raises(ValueError, match=message):
        parsed_tfrecords(file, **keywords)


def test_a_position_covers_the_values(file):
    position = parsed_tfrecords(file, missing=0).get_position()
    assert position["data"]["features"] == "89815a046408d76c"  # As in release 0.2.0.
    with pytest.raises(ValueError, match="features was"):
        parsed_tfrecords(file, missing=1).set_position(position)


def test_integers_that_would_be_rounded_beside_floats(tmp_path):
    rows = [{"small": [-(2**24), n], "time": 1_700_000_000 + n, "price": 0.5} for n in range(2)]
    file = write(tmp_path / "a", rows)
    assert read(file, inputs=["small", "price"])[1] == [-(2**24), 1, 0.5]
    assert read(file, inputs=["small", "time"])[1] == [-(2**24), 1, 1_700_000_001]
    with pytest.raises(DataError, match="'time' holds integers that would be rounded"):
        read(file, inputs=["small", "price", "time"])
