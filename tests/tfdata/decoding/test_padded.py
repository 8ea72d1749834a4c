"""`Padded` and the derived names."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Bucket, DataError, Image, Pack, Padded, Schema, Skip, Tensor, parsed_tfrecords, write_tfrecords
from keras_dsops.layers import ParseExample
from tests.support.datasets import first, ids
from tests.support.paths import FIXTURES
from tests.support.pictures import encoded
from tests.support.records import example, sequence_example, write
from tests.support.samples import picture
from tests.support.sequences import EVERYTHING, STRIDE, write_lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LISTS = [[4, 5, 6], [7], [], [1, 2, 3, 4, 5]]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a", [{"id": n, "tokens": tokens} for n, tokens in enumerate(LISTS)])


def test_each_derived_name(file):
    assert first(file, {"tokens": Padded(4, value=-1, truncate=True)}, inputs=EVERYTHING) == {
        "tokens": [[4, 5, 6, -1], [7, -1, -1, -1], [-1] * 4, [1, 2, 3, 4]],
        "mask": [[True, True, True, False], [True, False, False, False], [False] * 4, [True] * 4],
        "length": [3, 1, 0, 4],
        "segments": [[1, 1, 1, 0], [1, 0, 0, 0], [0] * 4, [1] * 4],
        "positions": [[0, 1, 2, 0], [0] * 4, [0] * 4, [0, 1, 2, 3]],
        "next": [[5, 6, -1, -1], [-1] * 4, [-1] * 4, [2, 3, 4, -1]],
        "has_next": [[1, 1, 0, 0], [0] * 4, [0] * 4, [1, 1, 1, 0]],
    }


@pytest.mark.parametrize(
    ("spec", "static", "widths"),
    [(Padded(), None, [3, 1, 1, 5]), (Padded(multiple=4), None, [4, 4, 4, 8]), (Padded(6), 6, [6] * 4)],
)
def test_widths(file, spec, static, widths):
    dataset = parsed_tfrecords(file, {"tokens": spec}, inputs=EVERYTHING, batch_size=1, shuffle=False)
    assert {part.shape[1] for name, part in dataset.element_spec.items() if name != "length"} == {static}
    assert [batch["mask"].shape[1] for batch in dataset] == widths


def steps(length, shape=()):
    return (np.arange(length * np.prod(shape, dtype=int)).reshape(length, *shape) + 10 * length).astype(np.float32)


def frames(length):
    return np.full((length, 2, 2, 3), 10 * length, np.uint8) + np.arange(length, dtype=np.uint8).reshape(-1, 1, 1, 1)


def words(length):
    return np.array([b"word %d" % number for number in range(length)], object)


def pngs(length):
    return [encoded(picture(2, 2, tuple(frame[0, 0].tolist())), "PNG") for frame in frames(length)]


def grid(length):
    return steps(length, [2])


# How a list of some length is stored, its spec, and its values.
KINDS = {
    "floats": (lambda n: example({"a": steps(n) if n else None}), None, steps),
    "strings": (lambda n: example({"a": words(n).tolist() or None}), None, words),
    "sparse": (lambda n: example({"a": steps(n) if n else None}), tf.io.VarLenFeature(tf.float32), steps),
    "flat grid": (lambda n: example({"a": grid(n) if n else None}), Tensor("float16", (None, 2)), grid),
    "raw": (lambda n: example({"a": grid(n).tobytes()}), Tensor("float32", (None, 2)), grid),
    "serialized": (
        lambda n: example({"a": tf.io.serialize_tensor(grid(n)).numpy()}),
        Tensor("float32", (None, 2)),
        grid,
    ),
    "feature list": (lambda n: sequence_example({}, {"a": list(grid(n))}), None, grid),
    "frames": (lambda n: sequence_example({}, {"a": pngs(n)}), Image(2), frames),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_list_is_padded_bucketed_and_packed(tmp_path, kind):
    record, spec, values = KINDS[kind]
    file, lengths = write(tmp_path / "a", map(record, [3, 0, 1, 5])), [3, 0, 1, 5]
    inputs, blank = {"a": "a", "next": "a:next", "mask": "a:mask"}, b"" if kind == "strings" else 0

    def batches(padded, batching=None, **keywords):
        features = {"a": padded} if padded else {"a": spec} if spec else None
        dataset = parsed_tfrecords(file, features, inputs=inputs, shuffle=False, batching=batching, **keywords)
        return dataset, list(dataset.as_numpy_iterator())

    _, [batch] = batches(Padded(4, truncate=True, of=spec))
    for row, length in enumerate(lengths):
        kept = values(length)[:4]
        assert batch["a"][row, : len(kept)].tolist() == kept.tolist() and (batch["a"][row, len(kept) :] == blank).all()
        assert batch["next"][row, : len(kept[1:])].tolist() == kept[1:].tolist() and batch["mask"][row].sum() == len(
            kept
        )
    with pytest.raises(DataError, match=r"record 3 at byte .*has length 5, but may have 4"):
        batches(Padded(4, of=spec))
    dataset, bucketed = batches(None, Bucket("a", widths=[2, 6]), batch_size=1)
    assert [batch["a"].shape[1] for batch in bucketed] == [6, 2, 2, 6] and dataset.column(
        "a:length"
    ).tolist() == lengths
    _, [batch] = batches(None, Pack("a", 2, split=True), cache=kind == "raw")
    assert batch["a"][batch["mask"]].tolist() == np.concatenate(list(map(values, lengths))).tolist()
    following = [np.concatenate([values(n)[1:], np.full_like(values(n)[:1], blank)]) for n in lengths]
    assert batch["next"][batch["mask"]].tolist() == np.concatenate(following).tolist()


def test_steps_that_vary_in_size_too(tmp_path):
    file = write(tmp_path / "a", [sequence_example({}, {"a": rows}) for rows in ([[1], [2, 3]], [[4, 5, 6]])])
    padded = first(file, {"a": Padded(3, value=9)}, inputs="a")
    assert padded == [[[1, 9, 9], [2, 3, 9], [9] * 3], [[4, 5, 6], [9] * 3, [9] * 3]]
    assert first(file, inputs="a:next", batching=Pack("a", 3))[0][0][:2] == [2, 3]


def test_lists_of_one_length_are_lists_too(tmp_path):
    file = write_lists(tmp_path, [3, 3])
    assert parsed_tfrecords(file, inputs="tokens:next").element_spec.shape == [None, 3]
    assert first(file, inputs="tokens:next") == [[2, 3, 0], [1002, 1003, 0]]
    assert first(file, {"tokens": Padded(4)}, inputs="tokens:length") == [3, 3]
    assert first(file, inputs="tokens:segments", batching=Pack("tokens", 7)) == [[1, 1, 1, 2, 2, 2, 0]]


def test_a_stored_feature_wins_and_other_endings_are_explained(tmp_path):
    file = write(tmp_path / "a", [{"a": [1, 2], "a:length": 9, "a:b": [1]}, {"a": [3], "a:length": 8, "a:b": [1, 2]}])
    assert first(file, inputs={"stored": "a:length", "derived": "a:b:length"}) == {"stored": [9, 8], "derived": [1, 2]}
    with pytest.raises(DataError, match="Derived names end in ':mask'"):
        parsed_tfrecords(file, inputs="a:masks")
    with pytest.raises(DataError, match="'aa' is in no record"):
        parsed_tfrecords(file, inputs="aa:mask")


def test_a_longer_list_is_an_error_or_skipped(tmp_path):
    files = write_lists(tmp_path, [2, 3, 1, 9, 4], [2, 3])
    records = [len(record) + 16 for record in tf.data.TFRecordDataset(max(files.iterdir())).as_numpy_iterator()]
    with pytest.raises(
        DataError, match=rf"00001-of-00002', record 1 at byte {records[0]}: .*Padded\(4, truncate=True\)"
    ):
        parsed_tfrecords(files, {"tokens": Padded(4)})
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        dataset = parsed_tfrecords(files, {"tokens": Padded(4)}, inputs={"id": "id", "t": "tokens"}, on_error=Skip(1))
    assert sorted(ids(dataset)) == [0, 1, 2, 4] and dataset.num_records == 4
    assert parsed_tfrecords(files, {"tokens": Padded(4)}, where=lambda f: f["tokens:length"] <= 4).num_records == 4
    with pytest.raises(tf.errors.InvalidArgumentError, match="has 9 values, but may have 4"):
        list(parsed_tfrecords(files, {"tokens": Padded(4)}, index=False))
    with pytest.raises(DataError, match=r"found 3 int64 values.*`Padded\(2, truncate=True\)`.*Skip"):
        parsed_tfrecords(files, {"tokens": tf.io.FixedLenFeature([2], tf.int64)})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Padded(0), "`length` must be between"),
        (lambda: Padded(truncate=True), "needs a length"),
        (lambda: Padded(value=[0]), "a number or a string"),
        (lambda: Padded(value="pad"), "holds int64, so it cannot be padded"),
        (lambda: Padded(value=0.5), "holds int64, so it cannot be padded"),
        (lambda: Padded(value=-1, of=Tensor("uint8", (None,))), "holds uint8, so it cannot be padded"),
        (lambda: Padded(of=tf.io.SparseFeature("id", "tokens", tf.int64, 9)), "needed as a list"),
    ],
)
def test_wrong_specs(file, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parsed_tfrecords(file, {"tokens": make()})


def test_text_that_is_not_tokenised(tmp_path):
    with pytest.raises(DataError, match=r"just one value in each record. If it is text, store its tokens"):
        parsed_tfrecords(write(tmp_path / "a", [{"text": b"some words"}] * 2), batching=Bucket("text"))


@pytest.mark.parametrize(
    ("keywords", "fix"),
    [
        ({"label": "tokens:next"}, "sample_weight='tokens:has_next'"),
        ({"label": "tokens:next", "sample_weight": "tokens:mask"}, "sample_weight='tokens:has_next'"),
        ({"label": "tags", "features": {"tags": Padded(4)}}, "sample_weight='tags:mask'"),
        ({"label": "tags", "batching": Pack("tokens", 4)}, "sample_weight='tags:mask'"),
        ({"label": "tags", "batching": Bucket("tokens")}, "sample_weight='tags:mask'"),
        ({"label": "tokens:next", "sample_weight": "tokens:has_next"}, None),
        ({"label": "tags", "sample_weight": "tokens:mask"}, None),
        ({"label": "tags", "features": {"tags": Padded(4, value=-1)}}, None),
    ],
)
def test_padding_is_not_trained_on(tmp_path, keywords, fix):
    dataset = parsed_tfrecords(write_lists(tmp_path, [2, 4]), inputs="tokens", **keywords)
    model = keras.Sequential([keras.layers.Embedding(2 * STRIDE, 1)])
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match=fix) if fix else contextlib.nullcontext():
        assert np.isfinite(model.fit(dataset, verbose=0).history["loss"]).all()


def test_stored_schemas_and_layers(file, tmp_path):
    schema = parsed_tfrecords(file, {"tokens": Padded(6, multiple=2, value=-1)}, inputs=EVERYTHING).schema
    assert Schema.from_json(schema.to_json()) == schema == Schema.load(FIXTURES / "schema-v1-lists.json")
    assert "tokens:mask       bool     [6]    derived" in str(schema)
    records, expected = keras.Input((), dtype="string"), first(file, schema)
    keras.Model(records, ParseExample(schema)(records)).save(tmp_path / "model.keras")
    serialized = tf.constant([example({"tokens": tokens}) for tokens in LISTS])
    found = keras.saving.load_model(tmp_path / "model.keras")(serialized)
    assert {name: values.numpy().tolist() for name, values in found.items()} == expected
    assert first(file, {**schema, "tokens": Padded(2, truncate=True)})["tokens:length"] == [2, 1, 0, 2]

    without_data = Schema({"tokens": Padded(5), "words": Padded(value="?")}).select(["tokens:mask", "words"])
    found = ParseExample(Schema.from_json(without_data.to_json()))(serialized)
    assert found["tokens:mask"].numpy().sum() == 9 and found["words"].numpy().tolist() == [[b"?"]] * 4
    with pytest.raises(tf.errors.InvalidArgumentError, match="has 5 values, but may have 4"):
        ParseExample({"tokens": Padded(4)})(serialized)


@pytest.mark.parametrize("keywords", [{}, {"features": {"tokens": Padded(9)}}, {"batching": Pack("tokens", 5)}])
def test_adapting_leaves_padding_out(file, keywords):
    dataset = parsed_tfrecords(file, inputs="tokens", **keywords)
    assert float(np.ravel(dataset.adapt(keras.layers.Normalization(axis=None)).mean)[0]) == pytest.approx(37 / 9)
    assert sorted(dataset.adapt(keras.layers.IntegerLookup()).get_vocabulary()) == [-1, *range(1, 8)]


def test_writing_keeps_the_lists_as_they_were_cut(file, tmp_path):
    selectors = {"inputs": {"id": "id", "where": "tokens:positions"}, "label": "tokens:length", "shuffle": False}
    dataset = parsed_tfrecords(file, {"tokens": Padded(4, truncate=True)}, batching=Pack("tokens", 8), **selectors)
    write_tfrecords(tmp_path / "copy", dataset)
    copy = parsed_tfrecords(tmp_path / "copy")
    assert [each.tolist() for each in copy.column("tokens")] == [tokens[:4] for tokens in LISTS]
    assert sorted(copy.schema) == ["id", "tokens"]
