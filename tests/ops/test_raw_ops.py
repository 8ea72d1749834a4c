import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import ops
from tests.support.datasets import graph_nodes, plain
from tests.support.records import sequence_example
from tests.support.samples import MIXED_RECORDS

Dataset, io = tf.data.Dataset, tf.io
ID = {"id": io.FixedLenFeature([], tf.int64)}
STEPS = io.FixedLenSequenceFeature([], tf.float32, True)


@pytest.mark.parametrize(
    "features",
    [
        {
            "b": io.FixedLenFeature([2], tf.int64),
            "é": io.VarLenFeature(tf.string),
            "Z": io.FixedLenFeature([], tf.float32, -1.0),
            "a": io.FixedLenSequenceFeature([2], tf.float32, True, 9.0),
            "at": io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64),
        },
        {"sparse": io.SparseFeature("at", "b", tf.int64, 5)},
        {"nested": io.RaggedFeature(tf.int64, "b", [io.RaggedFeature.RowLengths("rows")])},
    ],
)
def test_parse_equals_stock(features):
    [parsed] = ops.parse_example(
        Dataset.from_tensors(MIXED_RECORDS), features, num_parallel_calls=2, deterministic=True
    )
    expected = io.parse_example(MIXED_RECORDS, features)
    assert {k: plain(v) for k, v in parsed.items()} == {k: plain(v) for k, v in expected.items()}


@pytest.mark.parametrize(
    ("dataset", "features", "message"),
    [
        (lambda: Dataset.range(4).batch(2), ID, "strings"),
        (lambda: Dataset.from_tensor_slices(MIXED_RECORDS), ID, "batch"),
        (lambda: Dataset.from_tensors([MIXED_RECORDS]), ID, "batch"),
        (lambda: MIXED_RECORDS, ID, "tf.data.Dataset"),
        (None, {}, "at least one"),
        (None, {"a": STEPS._replace(shape=[0])}, "must hold 1 to"),
        (None, {"a": ID["id"]._replace(shape=[None, 0])}, "unknown shape"),
        (None, {"a": ID["id"]._replace(shape=[10**10])}, "must hold 1 to"),
        (None, {"a": io.FixedLenFeature([], tf.float64)}, "store only"),
        (None, {"a": io.FixedLenFeature([2], tf.int64, [1, 2, 3])}, "default"),
        (None, {"a": io.FixedLenFeature([], tf.int64, "x")}, "default"),
        (None, {"b": io.VarLenFeature(tf.int64), "c": io.RaggedFeature(tf.int64, "b")}, "two ways"),
    ],
)
def test_parse_refuses(dataset, features, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.parse_example(dataset() if dataset else Dataset.from_tensors(MIXED_RECORDS), features)


@pytest.mark.parametrize(
    ("record", "message"),
    [(sequence_example({"id": 1}, {"steps": [1]}), "SequenceExample"), (b"\xff\xfe\x80 binary", "must_be_Examples")],
)
def test_parse_fails_on_other_records(record, message):
    with pytest.raises(tf.errors.OpError, match=message):
        list(ops.parse_example(Dataset.from_tensors([record]), ID))


def test_interleave_equals_stock_and_sets_every_attribute():
    offset = tf.constant(100, tf.int64)
    # The last three end on whole blocks. Otherwise timing decides the order, in stock TensorFlow too.
    lengths = Dataset.from_tensor_slices(np.array([0, 1, 3, 4, 6, 8]))

    def rows(number):
        return Dataset.range(offset * number, offset * number + number)

    ours = ops.parallel_interleave(
        lengths,
        rows,
        3,
        2,
        buffer_output_elements=5,
        prefetch_input_elements=1,
        deterministic=True,
        name="mix",
    )
    assert list(ours.as_numpy_iterator()) == list(lengths.interleave(rows, 3, 2).as_numpy_iterator())
    attributes = graph_nodes(ours)["LegacyParallelInterleaveDatasetV2"].attr
    assert attributes["deterministic"].s == b"true" and b"mix" in attributes["metadata"].s


def too_short():
    return Dataset.range(2).apply(tf.data.experimental.assert_cardinality(3))


@pytest.mark.parametrize(
    ("outer", "inner"), [(too_short, lambda: Dataset.range(1)), (lambda: Dataset.range(1), too_short)]
)
def test_interleave_passes_on_errors_at_the_end_of_a_sequence(outer, inner):
    with pytest.raises(tf.errors.FailedPreconditionError):
        list(ops.parallel_interleave(outer(), lambda _: inner(), 2))


@pytest.mark.parametrize("name", ["cycle_length", "block_length", "buffer_output_elements", "prefetch_input_elements"])
@pytest.mark.parametrize("value", [tf.data.AUTOTUNE, -2, 2**40, 1.5])
def test_interleave_refuses_bad_counts(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ops.parallel_interleave(Dataset.range(2), Dataset.range, **{"cycle_length": 1, name: value})


def test_intra_op():
    limited = ops.max_intra_op_parallelism(Dataset.range(4).map(tf.square), 2)
    np.testing.assert_array_equal(list(limited.as_numpy_iterator()), [0, 1, 4, 9])
    assert len(limited) == 4
    for value in (2**31, -1):
        with pytest.raises(ValueError, match="between"):
            ops.max_intra_op_parallelism(Dataset.range(1), value)
    with pytest.raises(ValueError, match="once"):
        ops.max_intra_op_parallelism(limited, 1)
