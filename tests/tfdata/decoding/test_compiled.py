"""`Tuning(parser="compiled")` gives the batches of TensorFlow's parser."""

import pytest
import tensorflow as tf

from keras_dsops import Tuning, parsed_tfrecords
from tests.support.datasets import graph_nodes, plain
from tests.support.records import example, write, write_shards
from tests.support.samples import SCHEMA, every_kind

COMPILED = Tuning(parser="compiled")


@pytest.mark.parametrize("index", [True, False])
def test_every_kind_of_feature(tmp_path, index):
    file = write(tmp_path / "a", [every_kind(number) for number in (0, 1, 2, 1, 0)])
    ours, stock = (
        parsed_tfrecords(file, SCHEMA, batch_size=2, seed=1, index=index, tuning=t) for t in (COMPILED, None)
    )
    assert ours.element_spec == stock.element_spec
    assert [tf.nest.map_structure(plain, batch) for batch in ours] == [tf.nest.map_structure(plain, b) for b in stock]


def test_numbers_do_not_reach_the_op(tmp_path):
    nodes = graph_nodes(parsed_tfrecords(write_shards(tmp_path, [5]), tuning=COMPILED))
    assert not any(name.startswith("ParseExample") for name in nodes)


def test_it_is_refused_where_only_tensorflows_ops_run(tmp_path):
    with pytest.raises(ValueError, match="only TensorFlow's ops"):
        parsed_tfrecords(tmp_path, tuning=Tuning(parser="compiled", reader="portable"))


def test_a_name_that_comes_twice_is_read_as_tensorflow_reads_it(tmp_path):
    features = {"fixed": tf.io.FixedLenFeature([], tf.int64, 7), "ragged": tf.io.RaggedFeature(tf.int64)}
    records = [example(dict.fromkeys(features, 1)) + example(dict.fromkeys(features, later)) for later in (2, None)]
    expected = tf.nest.map_structure(plain, tf.io.parse_example(records, features))
    for tuning in (COMPILED, None):
        [batch] = parsed_tfrecords(write(tmp_path / "a", records), features, shuffle=False, tuning=tuning)
        assert tf.nest.map_structure(plain, batch) == expected
