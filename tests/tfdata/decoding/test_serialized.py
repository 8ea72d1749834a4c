"""Serialized tensors that declare more values than they store."""

import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Bucket, Padded, Schema, Skip, Tensor, parsed_tfrecords, verify
from keras_dsops.layers import ParseExample
from tests.support.bombs import field, filled
from tests.support.datasets import first
from tests.support.records import example, sequence_example, write

FLOATS, STRINGS = Tensor("float32", (None,), "serialized"), Tensor("string", (None,), "serialized")
MOST_FLOATS = 2**20
SMALL, TOO_LARGE = filled([2]), filled([MOST_FLOATS + 1])
REFUSAL = r"v. repeats a value to fill.*4,194,304.*tf\.io\.serialize_tensor"


def parsed(spec, value):
    return ParseExample({"v": spec})([example({"v": value})])["v"]


@pytest.mark.parametrize(
    "keywords", [{}, {"index": False}, {"cache": True}, {"batching": Bucket("v")}], ids=lambda each: "".join(each)
)
def test_a_dataset_names_the_record(tmp_path, keywords):
    file = write(tmp_path / "a", [{"v": SMALL}, {"v": TOO_LARGE}])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 1 at byte .*{REFUSAL}"):
        list(parsed_tfrecords(file, {"v": FLOATS}, **keywords))


def test_column_and_where_refuse_it(tmp_path):
    file = write(tmp_path / "a", [{"v": TOO_LARGE}])
    with pytest.raises(ValueError, match=REFUSAL):
        parsed_tfrecords(file, {"v": FLOATS}).column("v")
    with pytest.raises(ValueError, match=REFUSAL):
        parsed_tfrecords(file, {"v": FLOATS}, where=lambda f: f.has("v") & (len(f["v"]) > 0))


def test_skip_leaves_it_out(tmp_path):
    file = write(tmp_path / "a", [{"v": TOO_LARGE}, {"v": SMALL}])
    with pytest.warns(UserWarning, match=REFUSAL):
        assert first(file, {"v": Padded(of=FLOATS)}, on_error=Skip(1)) == {"v": [[1, 1]]}


def test_a_step_of_a_feature_list_is_checked(tmp_path):
    file = write(tmp_path / "a", [sequence_example({}, {"v": [SMALL, TOO_LARGE]})])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 0 .*{REFUSAL}"):
        list(parsed_tfrecords(file, {"v": FLOATS}))


def test_inspect_says_so_and_suggests_no_spec(tmp_path, command):
    report = command("inspect", write(tmp_path / "a", [{"v": TOO_LARGE, "n": 1.5}]), "--json")
    assert "the first is too large" in report["features"]["v"]["note"] and "Tensor" not in report["call"]


@pytest.mark.parametrize(
    ("spec", "value", "cause"),
    [
        (FLOATS, TOO_LARGE, "repeats a value"),
        (STRINGS, filled([2**12], bytes(2**13)), "repeats a value"),
        (FLOATS, filled([2**23], 1), "no serialized tensor"),
        (
            Tensor("float32", (None, 2), "serialized"),
            filled([MOST_FLOATS]) + field(2, b"\x12\x02\x08\x02"),
            "repeats a value",
        ),
    ],
    ids=["floats", "a long string", "another dtype", "a shape in two pieces"],
)
def test_the_layer_and_verify_agree(tmp_path, spec, value, cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        parsed(spec, value)
    [fault] = verify(write(tmp_path / "a", [{"v": value}]), decode={"v": spec})
    assert cause in fault.cause


def test_a_tensor_of_the_right_shape_cannot_add_to_it_after_its_values():
    spec, whole = Tensor("float32", (2,), "serialized"), tf.io.serialize_tensor([1.0, 2.0]).numpy()
    assert parsed(spec, whole).numpy().tolist() == [[1, 2]]
    with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSAL):
        parsed(spec, whole + field(4, b"") + TOO_LARGE)


def test_many_that_are_each_within_the_limit_are_refused(tmp_path):
    file = write(tmp_path / "a", [{"v": filled([MOST_FLOATS])}] * 65)
    with pytest.raises(ValueError, match="read together take over 268,435,456 bytes"):
        parsed_tfrecords(file, {"v": FLOATS}).column("v")
    with pytest.raises(tf.errors.InvalidArgumentError, match="read together take over 268,435,456 bytes"):
        ParseExample({"v": FLOATS})([example({"v": filled([MOST_FLOATS])})] * 65)


def test_the_limit_spares_tensors_that_are_small_or_store_their_values(tmp_path):
    whole = tf.io.serialize_tensor(np.ones(MOST_FLOATS + 1, np.float32)).numpy()
    for value, size in [(filled([MOST_FLOATS]), MOST_FLOATS), (whole, MOST_FLOATS + 1)]:
        assert parsed(FLOATS, value).numpy().sum() == size
        assert not verify(write(tmp_path / str(size), [{"v": value}]), decode={"v": FLOATS})
    words = [b"word %d" % number for number in range(5000)]
    assert parsed(STRINGS, tf.io.serialize_tensor(words).numpy()).numpy().tolist() == [words]


@pytest.mark.parametrize("dtype", ["qint8", tf.quint8])
def test_quantized_values_are_read_from_raw_bytes(tmp_path, dtype):
    dataset = parsed_tfrecords(write(tmp_path / "a", [{"v": b"\x01\x02"}]), {"v": Tensor(dtype, (2,), "raw")})
    [batch] = dataset
    assert batch["v"].dtype == dtype and batch["v"].numpy().tolist() == [[1, 2]]
    assert Schema.from_json(dataset.schema.to_json()) == dataset.schema and dataset.schema["v"].dtype == dtype
