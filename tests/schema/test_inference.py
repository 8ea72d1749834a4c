"""Inference, specs, and the shape of the elements."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dsops.catalog.shards
from keras_dsops import Image, Schema, Tensor, Tuning, infer_schema, parsed_tfrecords
from tests.support.datasets import first, ids, plain
from tests.support.paths import FIXTURES
from tests.support.records import example, sequence_example, write, write_shards
from tests.support.samples import MIXED_RECORDS

io = tf.io
ROWS = [
    {"id": 0, "pair": [1.0, 2.0], "text": b"a", "rare": 7, "tags": [b"x", b"y"], "gap": None},
    {"id": 1, "pair": [3.0, 4.0], "text": b"\0", "rare": [], "tags": [b"z"], "gap": 0.5},
    {"id": 2, "pair": [5.0, 6.0], "text": None},
]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "rows", ROWS)


@pytest.mark.parametrize("index", [True, False])
def test_inferred_values(file, index):
    with pytest.raises(ValueError, match=r"lack 'gap', 'rare'\. .*missing=0"):
        parsed_tfrecords(file, index=index)
    assert first(file, index=index) == {
        "id": [0, 1, 2],
        "pair": [[1, 2], [3, 4], [5, 6]],
        "text": [b"a", b"\0", b""],
        "rare": [7, 0, 0],
        "tags": [[b"x", b"y"], [b"z", b""], [b"", b""]],
        "gap": [0, 0.5, 0],
    }


def test_lists_are_padded_to_their_own_batch(tmp_path):
    file = write(tmp_path / "a", [{"v": [1] * length} for length in (1, 2, 5, 1)])
    assert [batch.shape for batch in parsed_tfrecords(file, inputs="v", batch_size=2, shuffle=False)] == [
        (2, 2),
        (2, 5),
    ]


def test_grammar(file):
    assert first(file, inputs="id") == [0, 1, 2]
    assert first(file, inputs=["pair", "id"], label=["id"], sample_weight="id") == (
        [[1, 2, 0], [3, 4, 1], [5, 6, 2]],
        [[0], [1], [2]],
        [0, 1, 2],
    )
    assert first(file, inputs={"n": ["id", "gap"], "t": "text"})["n"] == [[0, 0], [1, 0.5], [2, 0]]
    assert first(file, {"pair": io.FixedLenFeature([2], tf.float32)}, label="id")[0].keys() == {"pair"}
    assert list(parsed_tfrecords(file, inputs=["id", "id"]).schema) == ["id"]
    assert parsed_tfrecords(file, inputs=["id", "id"]).element_spec.dtype == tf.int64
    assert first(file, {"rare": io.FixedLenFeature([], tf.int64, -1)}, inputs="id", label="rare")[1] == [7, -1, -1]


def test_transform_may_be_a_layer_or_use_python_control_flow(file):
    def clip(x):
        if tf.reduce_sum(x) > 1:
            x = x * 0
        return x

    assert first(file, inputs="id", label="id", transform=clip) == ([0, 0, 0], [0, 1, 2])
    assert first(file, inputs="pair", transform=keras.layers.Normalization(mean=1, variance=4))[0] == [0, 0.5]


EVERY_SPEC = {
    "é": io.VarLenFeature(tf.string),
    "Z": io.FixedLenFeature([], tf.float32, float("inf")),
    "a": io.FixedLenSequenceFeature([2], tf.float32, True, 9.0),
    "sparse": io.SparseFeature("at", "b", tf.int64, 5),
    "nested": io.RaggedFeature(tf.int64, "b", [io.RaggedFeature.RowLengths("rows")]),
}


def test_tf_io_specs_equal_stock(tmp_path):
    expected = {name: plain(io.parse_example(MIXED_RECORDS, {name: spec})[name]) for name, spec in EVERY_SPEC.items()}
    assert first(write(tmp_path / "a", MIXED_RECORDS), EVERY_SPEC) == expected


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": "piar"}, r"'piar' is in no record of .*rows.*Did you mean 'pair'"),
        ({"features": {"tag": io.VarLenFeature(tf.string)}}, "Did you mean 'tags'"),
        (
            {"features": {"id": io.FixedLenFeature([], tf.float32)}},
            r"rows', record 0 .*'id': expected 1 float32.*1 int64",
        ),
        ({"features": {"tags": io.FixedLenFeature([2], tf.string)}}, r"record 1 .*expected 2 bytes values.*found 1"),
        ({"features": {"tags": io.FixedLenSequenceFeature([2], tf.string)}}, "record 1 .*multiple of 2"),
        ({"inputs": "id", "label": "rare"}, r"record 1 .*'rare'.*missing.*default"),
        ({"inputs": ["id", "tags"]}, "varies in length"),
        ({"inputs": ["id", "text"]}, "holds strings"),
        ({"features": ["id"]}, "use `inputs`"),
        ({"inputs": []}, "must be a feature name"),
        ({"batch_size": 0}, "batch_size"),
        ({"inputs": "id", "remainder": "drop"}, "leaves nothing"),
        ({"remainder": "pad"}, "need a `label`"),
        ({"subset": "training"}, "validation_split"),
        ({"validation_split": 0.5}, "subset"),
        ({"shuffle": 1000}, "shuffle"),
    ],
)
def test_mistakes_are_reported_when_the_dataset_is_built(file, keywords, message, index):
    with pytest.raises((TypeError, ValueError), match=message):
        parsed_tfrecords(file, index=index, **keywords)


def test_conflicting_dtypes_name_the_odd_record(tmp_path):
    write_shards(tmp_path, [5, 5], make=lambda n: {"v": 1.5 if n == 7 else 1})
    with pytest.raises(ValueError, match=r"00001-of-00002', record 2 .*expected 1 int64 value, but found 1 float32"):
        infer_schema(tmp_path)


def test_a_feature_that_never_has_a_kind(tmp_path):
    file = write(tmp_path / "a", [{"id": 1, "void": None}])
    assert list(infer_schema(file)) == ["id"]
    with pytest.raises(ValueError, match="dtype is unknown"):
        parsed_tfrecords(file, inputs="void")


class TestBeyondTheSample:
    @pytest.fixture(autouse=True)
    def small_sample(self, monkeypatch):
        monkeypatch.setattr(keras_dsops.catalog.shards, "EXACT_COUNT_BYTES", 1000)

    def stream(self, tmp_path, last, usual=lambda n: {"id": n, "v": 1}, **keywords):
        write_shards(tmp_path, [3000, 3000], make=lambda n: last if n == 5999 else usual(n))
        tuning = Tuning(memory_budget=200_000)
        return parsed_tfrecords(tmp_path, index=False, batch_size=500, tuning=tuning, **keywords)

    def test_a_missing_number_is_an_error_unless_it_is_filled(self, tmp_path):
        with pytest.raises(tf.errors.OpError, match=r"record 2999 .*'v'.*`missing`"):
            ids(self.stream(tmp_path, {"id": 5999}))
        assert sorted(ids(self.stream(tmp_path, {"id": 5999}, missing=0))) == list(range(6000))

    def test_a_new_feature_is_refused_if_all_were_asked_for(self, tmp_path):
        last = {"id": 5999, "v": 1, "new": 1}
        with pytest.raises(tf.errors.OpError, match=r"00001-of-00002' has values of 'new'.*`index=False`"):
            ids(self.stream(tmp_path, last))
        assert sorted(ids(self.stream(tmp_path, last, inputs="id"))) == list(range(6000))

    def test_the_first_value_of_a_feature_that_was_left_out_is_refused(self, tmp_path):
        dataset = self.stream(tmp_path, {"id": 5999, "v": 1}, lambda n: {"id": n, "v": None})
        with pytest.raises(tf.errors.OpError, match="has values of 'v'"):
            ids(dataset)

    def test_a_late_context_feature_is_not_hidden_by_a_feature_list(self, tmp_path):
        last, usual = sequence_example({"a": 1}, {"a": [2]}), sequence_example({}, {"a": list(range(9))})
        with pytest.raises(tf.errors.OpError, match="has values of 'a'"):
            ids(self.stream(tmp_path, last, lambda n: usual, inputs="a"))

    def test_a_misfit_is_named(self, tmp_path):
        dataset = self.stream(tmp_path, example({"id": [1, 2], "v": 1}))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"00001-of-00002', record 2999 .*found 2 int64"):
            ids(dataset)


def test_schema_format_is_pinned(tmp_path):
    schema = Schema(
        EVERY_SPEC
        | {
            "raw": io.FixedLenFeature([2], tf.string, [b"\xff\0", "é"]),
            "nan": io.FixedLenFeature([], tf.float32, np.nan),
            "steps": Tensor("int32", (None, None), "int64_list"),
            "photo": Image((4, 6), 1, "float32", resize="pad"),
        },
        feature_lists=["steps"],
    )
    schema.save(tmp_path / "schema.json")
    assert Schema.load(tmp_path / "schema.json") == Schema.load(FIXTURES / "schema-v1.json") == schema
    assert Schema.load(FIXTURES / "schema-v1.json")["raw"].default_value == [b"\xff\0", "é".encode()]
    (tmp_path / "notepad.json").write_text(schema.to_json(), "utf-16", newline="\r\n")
    assert Schema.load(tmp_path / "notepad.json") == schema != schema.select(["raw"])
    with pytest.raises(ValueError, match="Upgrade"):
        Schema.from_json(schema.to_json().replace('"version": 1', '"version": 2'))


def test_names_print_as_text(tmp_path):
    dataset = parsed_tfrecords(write(tmp_path / "a", [{"\x1b[31mred\n": 1}]))
    assert "\\x1b[31mred\\n  int64" in dataset.describe() and "\x1b" not in dataset.describe()
