"""A context feature and a feature list that share a name."""

import pytest
import tensorflow as tf

import keras_dsops
from keras_dsops import Image, Padded, Schema, infer_schema, parsed_tfrecords, verify
from tests.support.datasets import first
from tests.support.pictures import encoded
from tests.support.records import sequence_example, write
from tests.support.samples import picture

CLASH = "'a' names both a context feature and a feature list"
STEPS = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a", [sequence_example({"a": [n], "b": n / 2}, {"a": [7, 8]}) for n in range(3)])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"inputs": "a"},
        {"inputs": "b", "label": "a"},
        {"inputs": "a:length"},
        {"features": {"a": STEPS}},
        {"features": {"c": tf.io.RaggedFeature(tf.int64, "a")}},
        {"inputs": "b", "where": lambda f: f["a"] > 0},
        {"inputs": "b", "where": lambda f: f.has("a")},
    ],
)
def test_a_name_that_could_mean_either_is_refused(file, arguments):
    with pytest.raises(ValueError, match=CLASH):
        parsed_tfrecords(file, **arguments)


def test_the_other_features_can_be_read(file):
    dataset = parsed_tfrecords(file, inputs="b")
    assert dataset.column("b").tolist() == [0, 0.5, 1]
    for look_up in (lambda: dataset.column("a"), lambda: infer_schema(file)):
        with pytest.raises(ValueError, match=CLASH):
            look_up()


def test_the_features_can_say_which_is_meant(file):
    assert first(file, Schema({"a": STEPS}, feature_lists=["a"])) == {"a": [[7, 8]] * 3}
    assert first(file, Schema({"a": Padded(3)}, feature_lists=["a"])) == {"a": [[7, 8, 0]] * 3}
    assert first(file, Schema({"a": STEPS})) == {"a": [[0], [1], [2]]}
    context = {"a": tf.io.FixedLenFeature([], tf.int64)}
    dataset = parsed_tfrecords(file, context, where=lambda f: f["a"] > 0)
    assert dataset.column("a").tolist() == [1, 2] and first(file, dataset.schema) == {"a": [0, 1, 2]}
    with pytest.raises(ValueError, match="'a' in two ways"):
        parsed_tfrecords(file, Schema({"a": STEPS, "c": tf.io.RaggedFeature(tf.int64, "a")}, feature_lists=["a"]))


def test_one_with_no_values_hides_nothing(tmp_path):
    assert first(write(tmp_path / "a", [sequence_example({"a": 1}, {"a": []})])) == {"a": [1]}
    assert first(write(tmp_path / "b", [sequence_example({"a": None}, {"a": [2]})])) == {"a": [[2]]}


def test_the_commands_show_both(file, command):
    features = command("stats", file, "--json")["features"]
    assert [features[name]["numbers"]["max"] for name in ("a", "a (feature list)")] == [2, 8]
    report = command("inspect", file, "--json")
    assert [report["features"][name]["shape"] for name in ("a", "a (feature list)")] == ["[]", "[None]"]
    assert "Left out, as each names both" in report["notes"][0]
    assert list(eval(report["call"], {"keras_dsops": keras_dsops}).schema) == ["b"]
    rows = [line.split() for line in command("head", file, "-n", 1).splitlines()]
    assert ["a", "0"] in rows and ["a", "(feature", "list)", "[7],", "[8]"] in rows


def test_verify_decodes_both(tmp_path):
    good = encoded(picture(4, 4), "PNG")
    pairs = [(good, good), (good[:40], good), (good, good[:40])]
    file = write(tmp_path / "a", [sequence_example({"a": one}, {"a": [other]}) for one, other in pairs])
    assert [fault.record for fault in verify(file, decode=True)] == [1, 2]
    assert [fault.record for fault in verify(file, decode=Schema({"a": Image(2)}))] == [1]
