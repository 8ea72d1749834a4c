"""`ops.MultiDeviceIterator`, on logical CPUs."""

import gc
import os
import time

import pytest
import tensorflow as tf

from keras_dsops import distribute, ops
from tests.support.datasets import plain
from tests.support.devices import mirrored_on, use_logical_cpus

DEVICES = use_logical_cpus(2)
Dataset = tf.data.Dataset
on_two_and_four = pytest.mark.parametrize("replicas", [2, 4])


@on_two_and_four
def test_gives_each_device_an_element_in_turn_eagerly_and_in_a_function(replicas):
    devices = use_logical_cpus(replicas)
    iterator = ops.MultiDeviceIterator(Dataset.range(replicas * 3), devices)
    first = next(iterator)
    assert [int(value) for value in first] == list(range(replicas))
    assert [value.device[-5:] for value in first] == devices
    read = tf.function(lambda: iterator.get_next())
    assert int(read()[0]) == replicas
    twin = ops.MultiDeviceIterator.from_string_handle(iterator.string_handle())
    assert int(twin.get_next_as_optional().get_value()[0]) == 2 * replicas
    assert list(iterator) == [] and not twin.get_next_as_optional().has_value()
    with pytest.raises(tf.errors.OutOfRangeError):
        read()
    iterator.initialize()
    assert int(read()[1]) == 1


@on_two_and_four
def test_with_composites_and_a_short_last_step(replicas):
    strategy = mirrored_on(use_logical_cpus(replicas))
    rows = tf.ragged.constant([[number] * number for number in range(1, 6)])
    dataset = (
        Dataset.from_tensor_slices(rows).ragged_batch(1).map(lambda row: {"ragged": row, "sparse": row.to_sparse()})
    )
    iterator = ops.MultiDeviceIterator(dataset, strategy)
    parts = [part for step in iterator for part in strategy.experimental_local_results(step)]
    assert [row for part in parts for row in plain(part["ragged"])] == rows.to_list()

    @tf.function
    def total(source):
        result = tf.constant(0)
        for step in source:
            sums = strategy.run(lambda part: tf.reduce_sum(part["sparse"].values), args=(step,))
            result += strategy.reduce("SUM", sums, axis=None)
        return result

    iterator.initialize()
    assert total(iterator) == total(distribute(dataset, strategy)) == 55


def test_misuse():
    numbers = Dataset.range(4)
    for devices, keywords in [([], {}), ("CPU:0", {}), (["GPU:7"], {}), (DEVICES, {"max_buffer_size": -1})]:
        with pytest.raises((TypeError, ValueError)):
            ops.MultiDeviceIterator(numbers, devices, **keywords)
    with pytest.raises(ValueError, match="multiple"):
        ops.MultiDeviceIterator(Dataset.range(3), DEVICES)
    with pytest.raises(tf.errors.InvalidArgumentError, match="multiple"):
        list(ops.MultiDeviceIterator(numbers.filter(lambda number: number < 3), DEVICES))
    handle = ops.MultiDeviceIterator(numbers, DEVICES).string_handle()
    gc.collect()
    for stale in (handle, b"junk"):
        with pytest.raises(ValueError, match="still exists"):
            ops.MultiDeviceIterator.from_string_handle(stale)
    failing = ops.MultiDeviceIterator(Dataset.range(40).map(lambda number: 1 // (number % 2)), DEVICES)
    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError):
            next(failing)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_leaks_no_threads():
    def threads_after(count):
        for _ in range(count):
            iterator = ops.MultiDeviceIterator(Dataset.range(100), DEVICES)
            next(iterator)
            iterator.initialize()
            next(iterator)
        del iterator
        gc.collect()
        time.sleep(0.5)
        return len(os.listdir("/proc/self/task"))

    assert threads_after(3) + 3 >= threads_after(30)
