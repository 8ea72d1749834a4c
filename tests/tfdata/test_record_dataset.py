"""A `RecordDataset` among other datasets."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import parsed_tfrecords
from tests.support.datasets import ids
from tests.support.models import Recorder
from tests.support.processes import run_python
from tests.support.records import write_shards


def test_seed_follows_keras(tmp_path):
    files = write_shards(tmp_path, [100])

    def order(seed):
        keras.utils.set_random_seed(seed)
        return ids(parsed_tfrecords(files))

    assert order(1) == order(1) != order(2)


def test_is_an_ordinary_dataset(tmp_path):
    dataset = parsed_tfrecords(write_shards(tmp_path, [25]), inputs="id", batch_size=10)
    twice = ids(dataset.map(lambda x: x + 1).repeat(2).prefetch(2))
    assert sorted(twice[:25]) == sorted(twice[25:]) == list(range(1, 26)) and twice[:25] != twice[25:]
    assert len(dataset.take(2).map(tf.square)) == 2
    assert tf.function(lambda: dataset.reduce(np.int64(0), lambda total, x: total + tf.reduce_sum(x)))() == 300
    iterator, size = iter(dataset), tf.function(lambda iterator: tf.size(next(iterator)))
    assert [size(iterator), tf.size(iterator.get_next_as_optional().get_value()), size(iterator)] == [10, 10, 5]
    assert not iterator.get_next_as_optional().has_value()


def test_numpy_iterators_have_a_length_and_arrays_of_their_own(tmp_path):
    cached = parsed_tfrecords(write_shards(tmp_path, [9]), inputs="id", batch_size=4, shuffle=False, cache=True)
    for dataset in (cached, cached.map(abs), cached):
        batches, seen = dataset.as_numpy_iterator(), []
        assert len(batches) == 3
        for batch in batches:
            seen += batch.tolist()
            batch += 100
        assert seen == list(range(9))
    streamed = parsed_tfrecords(tmp_path, batch_size=4, index=False).as_numpy_iterator()
    with pytest.raises(TypeError, match="unknown"):
        len(streamed)
    assert len(list(streamed)) == 3


def test_steps_per_epoch(tmp_path):
    dataset = parsed_tfrecords(write_shards(tmp_path, [60]), label="y", batch_size=10)
    a, b, c, d = Recorder().record(dataset, epochs=4, steps_per_epoch=3)
    assert sorted(a + b) == sorted(c + d) == list(range(60))


def test_a_process_ends_cleanly_with_iterators_under_way(tmp_path):
    script = """
import sys, keras_dsops
dataset = keras_dsops.parsed_tfrecords(sys.argv[1], tuning=keras_dsops.Tuning(memory_budget=400_000))
for _ in range(20):
    next(iter(dataset))
kept = [iter(dataset.repeat().prefetch(10_000)), iter(dataset)]
print(len([next(iterator) for iterator in kept]))
"""
    assert run_python("-c", script, write_shards(tmp_path, [5000] * 2)) == "2\n"
