"""`where`, `sample` and `column` where they meet TensorFlow or Keras. tests/catalog/test_choosing.py has the rest."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_dsops import DataError, Image, Split, Tensor, parsed_tfrecords, write_tfrecords
from tests.support import choices
from tests.support.choices import click
from tests.support.datasets import ids
from tests.support.models import Regressor, Seen, compiled
from tests.support.records import sequence_example, write, write_shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), [130, 0, 70], ["", "GZIP"], click)


def kept(files, where, **keywords):
    return parsed_tfrecords(files, inputs="id", where=where, shuffle=False, **keywords).column("id").tolist()


def sides(files, split, **keywords):
    both = parsed_tfrecords(files, inputs="id", validation_split=split, subset="both", **keywords)
    return [side.column("id").tolist() for side in both]


def test_feature_lists_and_serialized_tensors(tmp_path):
    def record(n):
        tensor = tf.io.serialize_tensor(tf.constant([n, n], tf.float64)).numpy()
        return sequence_example({"id": n, "t": tensor}, {"steps": [[n, 1]] * n, "words": [b"w"] * n})

    files = write(tmp_path / "a", map(record, range(3)))
    dataset = parsed_tfrecords(files, {"t": Tensor("float64", (2,))})
    assert [steps.tolist() for steps in dataset.column("steps")] == [[], [[1, 1]], [[2, 1], [2, 1]]]
    assert dataset.column("t").tolist() == [[0, 0], [1, 1], [2, 2]]
    assert kept(files, lambda f: f.has("steps") & [list(words) != ["w"] for words in f["words"]]) == [2]


class TestMissingValues:
    @pytest.fixture
    def files(self, tmp_path):
        rows = [{"id": 0, "age": 30, "city": b"Bern", "y": 1}, {"id": 1}, {"id": 2, "age": [], "city": None, "y": 0}]
        return write(tmp_path / "a", [*rows, {"id": 3, "age": 0, "city": b"", "y": 1}])

    def test_an_integer_is_never_taken_for_zero(self, files):
        with pytest.raises(ValueError, match=r"`where` looks up 'age'.*f\.has\('age'\).*missing="):
            kept(files, lambda f: f["age"] < 18)
        assert kept(files, lambda f: (f["age"] < 18) & (f["city"] == ""), missing=0) == [1, 2, 3]
        assert parsed_tfrecords(files, inputs="id").column("age").tolist() == [30, None, None, 0]

    def test_a_test_or_a_default_needs_no_warning(self, files):
        assert kept(files, lambda f: f.has("age") & (f["age"] < 18)) == [3]
        features = {"age": tf.io.FixedLenFeature([], tf.int64, -1), "city": tf.io.FixedLenFeature([], tf.string, "?")}
        assert kept(files, lambda f: (f["age"] == -1) & (f["city"] == "?"), features=features) == [1, 2]

    def test_records_that_are_dropped_need_no_label(self, files, monkeypatch):
        with pytest.raises(DataError, match=r"record 1 .*'y'.*missing"):
            parsed_tfrecords(files, inputs="id", label="y", where=lambda f: f["id"] < 2)
        monkeypatch.delattr("keras_dsops.records.framing.scan")  # Nor are they read to find that out.
        dataset = parsed_tfrecords(files, inputs="age", label="y", where=lambda f: f.has("age"), shuffle=False)
        assert [part.tolist() for part in next(dataset.as_numpy_iterator())] == [[30, 0], [1, 1]]

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_a_gap_in_a_data_frame_is_one(self, tmp_path, dtype):
        frame = pd.DataFrame({"id": range(3), "y": np.array([1, np.nan, 0], dtype)})
        files = write_tfrecords(tmp_path / "b", frame, float_dtype=dtype)
        assert kept(files, lambda f: f.has("y")) == [0, 2]

    def test_a_missing_group_is_a_fault(self, files):
        with pytest.raises(DataError, match=r"record 1 .*'city'.*missing"):
            sides(files, Split(0.5, by="city"))


def test_sample_is_for_training_only(clicks):
    options = {"inputs": {"id": "id", "x": "x"}, "label": "y", "sample": choices.sample}
    assert sorted(ids(parsed_tfrecords(clicks, training=False, **options))) == list(range(200))
    assert ids(parsed_tfrecords(clicks, shuffle=False, **options)) == list(range(200))
    sampled = parsed_tfrecords(clicks, **options)
    assert "122 rows an epoch from 200 records" in sampled.describe()
    assert float(sampled.adapt(keras.layers.Normalization(axis=None), "id").mean.numpy().item()) == pytest.approx(99.5)
    compiled(Regressor((seen := Seen()).note)).evaluate(sampled, verbose=0)
    assert sorted(seen.take()) == list(range(200))


def test_repeats_of_an_image_are_cropped_apart_and_dropped_ones_not_decoded(tmp_path):
    picture = tf.io.encode_png(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).numpy()
    files = write(tmp_path / "a", [{"image": picture, "id": 0}, {"image": b"broken", "id": 1}])
    options = {"where": lambda f: f["id"] == 0, "sample": lambda f: 6, "batch_size": 1, "inputs": "image", "seed": 0}
    dataset = parsed_tfrecords(files, {"image": Image(4, random_crop=0.1)}, **options)
    position, crops = dataset.get_position(), [batch.tobytes() for batch in dataset.as_numpy_iterator()]
    dataset.set_position(position | {"step": 2})
    assert len(set(crops)) == 6 and [batch.tobytes() for batch in dataset.as_numpy_iterator()] == crops[2:]


def test_column_needs_an_index(tmp_path):
    files = write_shards(tmp_path, [9])
    with pytest.raises(ValueError, match="without `index=False`"):
        parsed_tfrecords(files, index=False).column("id")


def test_a_cache_holds_only_what_where_keeps_and_one_for_each(clicks, tmp_path):
    for limit in (10, 20, 10):
        dataset = parsed_tfrecords(clicks, inputs="id", where=lambda f, n=limit: f["id"] < n, cache=tmp_path)
        assert sorted(ids(dataset)) == list(range(limit)) and f"cache: {8 * limit} bytes" in dataset.describe()
    assert len(list(tmp_path.iterdir())) == 2
