"""Each private part of TensorFlow or Keras that the package touches still does what it is used for."""

import ast
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers import data_adapters

import keras_dsops
from keras_dsops import internals
from keras_dsops.ops import stages
from keras_dsops.pipeline import keras_checks
from tests.support import ROOT, run_python, write_shards
from tests.test_invariants import every_mode, open_in
from tests.test_ops import graph_nodes

Dataset = tf.data.Dataset


def model():
    built = keras.Sequential([keras.layers.Dense(1)])
    built.compile("sgd", "mse")
    return built


def batches(count):
    return Dataset.from_tensors((np.ones((2, 1)), np.ones(2))).repeat(count)


def test_private_modules_and_raw_ops_are_used_in_one_place():
    for path in (ROOT / "keras_dsops").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert path.parent.name == "internals" or not any(
            m.startswith(("tensorflow.python", "keras.src")) for m in modules
        )
        assert path.parent.name == "ops" or not any(getattr(node, "attr", "") == "raw_ops" for node in nodes), path


def test_importing_changes_no_global_state():
    script = """
import logging, os, random, signal, threading, warnings, keras, numpy, tensorflow
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    listeners = handlers, list(warnings.filters), list(logging.root.handlers)
    return dict(os.environ), random.getstate(), threading.active_count(), listeners
before = state()
import keras_dsops
cpu = tensorflow.config.list_physical_devices("CPU")[0]
tensorflow.config.set_logical_device_configuration(cpu, [tensorflow.config.LogicalDeviceConfiguration()] * 2)
print(state() == before)
"""
    assert run_python("-c", script) == "True\n"


@every_mode
def test_reading_leaves_the_allocator_alone(tmp_path, mode):
    dataset = open_in(mode, write_shards(tmp_path, [9]), cache=mode == "fast")
    assert "PyFunc" in graph_nodes(dataset) and "GeneratorDataset" not in graph_nodes(dataset)


def test_a_generator_lives_as_long_as_its_iterator():
    closed = []

    def numbers(first):
        try:
            yield from range(first, 9)
        finally:
            closed.append(first)

    dataset = stages.from_python(numbers, [tf.constant(5, tf.int64)], tf.TensorSpec([], tf.int64))
    iterator = iter(dataset)
    assert int(next(iterator)) == 5 and list(dataset.as_numpy_iterator()) == [5, 6, 7, 8]
    assert int(next(iterator)) == 6 and closed == [5]
    del iterator
    assert closed == [5, 5]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    modules = [keras_dsops, *filter(inspect.ismodule, (getattr(keras_dsops, name) for name in keras_dsops.__all__))]
    assert [name for module in modules for name in module.__all__ if name not in reference] == []


def test_tracing_and_structures():
    spec = {"a": tf.RaggedTensorSpec([None, None], tf.int64)}
    with internals.tracing(own_code=True):
        function, result = internals.trace(lambda element: element, spec)
    assert result == spec and function.function_def.attr["experimental_ints_on_device"].b
    assert internals.output_signature(spec)["output_types"] == [tf.variant]
    value = {"a": tf.ragged.constant([[1], []], tf.int64)}
    assert internals.from_tensor_list(spec, internals.to_tensor_list(spec, value))["a"].to_list() == [[1], []]
    with internals.tracing(own_code=False):
        assert list(Dataset.range(2).map(lambda n: n * 5 if n > 0 else n).as_numpy_iterator()) == [0, 5]


def test_eager_iterators_read_through_fetch():
    class Constant(internals.EagerIterator):
        def fetch(self):
            return tf.constant(7, tf.int64)

    iterator = Constant(Dataset.range(3))
    assert [next(iterator), iterator.get_next(), iterator.get_next_as_optional().get_value()] == [7, 7, 7]
    assert tf.function(lambda optional: optional.get_value())(iterator.get_next_as_optional()) == 7
    assert tf.raw_ops.IteratorGetNext(**iterator.arguments_of_get_next()) == [0]


def test_dataset_steps_are_recognised():
    source = Dataset.range(3)
    derived = source.map(abs).map(abs, 2).with_options(tf.data.Options()).take(2).repeat().prefetch(1)
    assert internals.batchwise_steps(derived, source) == ["prefetch", "repeat", "take", "options", "parallelmap", "map"]
    assert internals.batchwise_steps(source.skip(1), source) is None


def test_distribution_helpers():
    spec = tf.TensorSpec([], tf.int32)
    assert tf.type_spec_from_value(internals.per_replica([tf.constant(1)] * 2)) == internals.per_replica_spec(spec, 2)
    assert internals.spec_of_one_replica(internals.per_replica_spec(spec, 2)) == spec
    assert internals.is_default_strategy(tf.distribute.get_strategy())
    assert data_adapters.is_tf_dataset(internals.DistributedDataset())


def test_cancellation():
    manager = internals.CancellationManager()
    waits = manager.get_cancelable_function(
        tf.function(lambda: tf.queue.FIFOQueue(1, tf.int32).dequeue()).get_concrete_function()
    )
    manager.start_cancel()
    with pytest.raises(tf.errors.CancelledError):
        waits()


def test_the_model_is_found_only_when_keras_asks(tmp_path, monkeypatch):
    asked, fitted = [], model()
    monkeypatch.setattr(keras_checks, "check_model", lambda model, *_: asked.append(model))
    dataset = keras_dsops.parsed_tfrecords(write_shards(tmp_path, [4]), inputs="x", label="y")
    ask_inside_fit = keras.callbacks.LambdaCallback(on_train_begin=lambda _: dataset.cardinality())
    fitted.fit(dataset, callbacks=[ask_inside_fit], verbose=0)
    by_keras = len(asked)
    fitted.fit(dataset, verbose=0)
    assert by_keras and asked == [fitted] * 2 * by_keras


def test_the_epoch_loop_can_be_resumed():
    steps = []

    class Skipper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.loop = internals.EpochLoop()
            internals.set_initial_epoch(self.model, 1)

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.loop.resume(0, 2, lambda: steps.append("skipped"))

        def on_train_batch_end(self, batch, logs=None):
            steps.append(batch)

        def on_epoch_end(self, epoch, logs=None):
            steps.append(
                (self.loop.keeps_iterator, self.loop.length, self.loop.is_running(), self.loop.dataset is data)
            )

    data = batches(6)
    model().fit(data, steps_per_epoch=3, epochs=3, callbacks=[Skipper()], verbose=0)
    assert steps == ["skipped", 2, (True, 6, True, True), 0, 1, 2, (False, 6, True, True)]


def test_the_first_build_can_be_replaced():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        fitted, specs = model(), []
    internals.replace_first_build(fitted, specs.append)
    fitted.evaluate(batches(1), verbose=0)
    assert specs == [batches(1).element_spec]
