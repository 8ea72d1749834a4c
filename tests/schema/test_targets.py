"""Labels and weights are never a 0 that nobody asked for."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dsops
import keras_dsops.catalog.shards
from keras_dsops import Padded, Schema, Skip, Tensor, infer_schema, parsed_tfrecords, write_tfrecords
from tests.support.records import example, sequence_example, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MADE_UP = {
    "none": lambda files: None,
    "inferred": infer_schema,
    "loaded": lambda files: Schema.from_json(infer_schema(files).to_json()),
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


def evaluated(files, features=None, **keywords):
    """The mean of `y` over the values that count."""
    model = keras.Sequential([keras.layers.Lambda(lambda x: keras.ops.zeros_like(x, "float32"))])
    model.compile("sgd", "mae", run_eagerly=True)
    return model.evaluate(parsed_tfrecords(files, features, inputs="y", label="y", **keywords), verbose=0)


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


def test_a_loaded_zero_fills_an_input_but_no_label(tmp_path):
    file = write(tmp_path / "a", [{"x": 1, "y": 7}, {"x": 2}])
    loaded = Schema.from_json(parsed_tfrecords(file, missing=0).schema.to_json())
    assert next(iter(parsed_tfrecords(file, loaded, inputs="y", shuffle=False))).numpy().tolist() == [7, 0]
    with pytest.raises(ValueError, match=r"record 1 .*'y'.*missing"):
        labels(file, loaded)


def test_the_schema_is_kept_for_positions_and_for_serving(tmp_path):
    schema = infer_schema(write(tmp_path / "a", [{"x": 1, "y": b"cat"}, {"x": 2}]))
    dataset = parsed_tfrecords(write(tmp_path / "b", [{"x": 1, "y": b"cat"}]), schema, label="y")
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
@pytest.mark.parametrize("schema_of", [lambda _: None, infer_schema])
def test_padding_that_nobody_chose_is_refused_with_fixes_that_work(tmp_path, make, schema_of):
    files = make(tmp_path)
    assert labels(files, schema_of(files)) == [[3, 0], [0, 2], [0, 0]]
    with pytest.raises(ValueError, match=r"'y' is padded.*sample_weight='y:mask'.*Padded\(value=0\)"):
        evaluated(files, schema_of(files))
    assert evaluated(files, schema_of(files), sample_weight="y:mask") == pytest.approx(5 / 3)
    assert evaluated(files, {"y": Padded(value=0)}) == pytest.approx(5 / 6)


def test_the_padding_of_a_stored_schema_counts_as_chosen_only_if_it_was(tmp_path):
    files, unchosen = plain_lists(tmp_path), Schema({"y": Padded(2)}).to_json()
    with pytest.raises(ValueError, match="'y' is padded"):
        evaluated(files, Schema.from_json(unchosen))
    as_released = unchosen.replace('"value": null', '"value": 0')
    assert evaluated(files, Schema.from_json(as_released)) == pytest.approx(5 / 6)


def test_only_padding_that_can_happen_is_refused(tmp_path):
    spec = {"y": tf.io.FixedLenSequenceFeature([], tf.int64, True)}
    even = write(tmp_path / "a", [{"y": [1, 2]}] * 2)
    assert evaluated(even, spec) == evaluated(even, {"y": Padded(2)}) == 1.5
    for features, options in (({"y": Padded(3)}, {}), ({"y": Padded(multiple=4)}, {}), (spec, {"index": False})):
        with pytest.raises(ValueError, match="'y' is padded"):
            evaluated(even, features, **options)
