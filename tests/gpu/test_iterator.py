"""Each kind of data reaches the right device with its values."""

import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import distribute, ops, parsed_tfrecords
from tests.support.devices import DEVICE_DTYPES, HOST_KINDS, rows_of_kind
from tests.support.records import write_shards


def listed(value):
    if isinstance(value, dict):
        return {dtype: listed(part) for dtype, part in value.items()}
    value = tf.sparse.to_dense(value) if isinstance(value, tf.SparseTensor) else value
    return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()


@pytest.mark.parametrize("kind", ["numbers", *HOST_KINDS])
def test_elements_arrive_eagerly_and_in_a_function(devices, kind):
    """The last step has one element, so the other devices get empty ones."""
    kinds = DEVICE_DTYPES if kind == "numbers" else [kind, "float32"]
    dataset = tf.data.Dataset.zip({name: rows_of_kind(name, len(devices) + 1) for name in kinds})
    expected = [*map(listed, dataset), *[{name: [] for name in kinds}] * (len(devices) - 1)]
    iterator = ops.MultiDeviceIterator(dataset, devices)
    first, last = iterator
    assert list(map(listed, first + last)) == expected
    places = devices if kind == "numbers" else ["CPU:0"] * len(devices)
    assert [element["float32"].device[-5:] for element in first] == places

    for read in (iterator.get_next, lambda: iterator.get_next_as_optional().get_value()):
        iterator.initialize()
        read = tf.function(read)
        assert list(map(listed, [*read(), *read()])) == expected
        assert not iterator.get_next_as_optional().has_value()


def test_an_end_within_a_step_is_explained(devices):
    numbers = tf.data.Dataset.range(9).filter(lambda number: number < 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="multiple"):
        tf.function(ops.MultiDeviceIterator(numbers, devices).get_next)()


@pytest.mark.parametrize("scope", ["device", "strategy"])
def test_a_custom_loop_inside_a_scope_sees_each_record_once(tmp_path, devices, strategy, scope):
    @tf.function
    def total(source):
        result = tf.constant(0, tf.int64)
        for ids in source:
            result += strategy.reduce("SUM", strategy.run(tf.reduce_sum, (ids,)), axis=None)
        return result

    with tf.device(devices[-1]) if scope == "device" else strategy.scope():
        dataset = parsed_tfrecords(write_shards(tmp_path, [30, 11]), inputs="id", batch_size=8)
        assert sorted(np.concatenate(list(dataset))) == list(range(41))
        distributed = distribute(dataset, strategy).map(lambda ids: ids + 1)
        parts = [part for step in distributed for part in strategy.experimental_local_results(step)]
        assert sorted(np.concatenate(parts)) == list(range(1, 42))
        assert [part.device[-5:] for part in parts] == devices * len(distributed)
        assert total(distributed) == sum(range(42))
