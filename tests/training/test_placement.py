"""An audit, with no GPU, of what would run on one.

CPU:1 and CPU:2 stand in for GPUs. Each op that is put on them is looked up among TensorFlow's GPU kernels.
"""

import contextlib
import dataclasses

import keras
import pytest
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_callbacks, op_def_registry

from keras_dsops import distribute, ops, parsed_tfrecords, prepare_model
from keras_dsops.callbacks import InputMonitor, Resume
from keras_dsops.ops import multi_device
from tests.support.devices import DEVICE_DTYPES, HOST_KINDS, mirrored_on, rows_of_kind, use_logical_cpus
from tests.support.models import Regressor, compiled, outcome
from tests.support.records import shards

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the kernel registry of a CUDA build")
STAND_INS = use_logical_cpus(3)[1:]
STRATEGY = mirrored_on(STAND_INS)
# The only dataset ops that belong on a device, with the arguments that hold a dataset. One cannot be copied to a GPU.
DATASET_ARGUMENTS = {
    "GeneratorDataset": {"handle"},
    "PrefetchDataset": {"input_dataset", "handle"},
    "OptionsDataset": {"input_dataset", "handle"},
    "MakeIterator": {"dataset"},
}


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    types: tuple  # Pairs such as ("T", tf.float32).
    device: str

    @property
    def gpu_kernels(self):
        types = {attribute: dtype.as_datatype_enum for attribute, dtype in self.types}
        return [
            kernel
            for kernel in kernels.get_registered_kernels_for_op(self.name).kernel
            if kernel.device_type in ("GPU", "DEFAULT")
            and all(types[c.name] in c.allowed_values.list.type for c in kernel.constraint if c.name in types)
        ]


def ops_in(nodes, device=""):
    """With those of the functions that they call. An op with no device of its own has its caller's."""
    for node in nodes:
        definition, place = op_def_registry.get(node.op), node.device or device
        defaults = {attribute.name: attribute.default_value for attribute in definition.attr}
        attributes = defaults | dict(node.attr)
        types = tuple((name, tf.as_dtype(value.type)) for name, value in attributes.items() if value.type)
        yield Op(node.op, types, place)
        for value in attributes.values():
            if value.func.name and node.op != "RemoteCall":
                yield from ops_in(function_named(value.func.name).node_def, place)


def function_named(name):
    return context.context().get_function_def(name)


@contextlib.contextmanager
def recorded():
    """Gives a list that will hold every op that ran, eagerly or in a function."""
    found, functions = [], set()

    def note(name, inputs, attributes, outputs, op_name=None, graph=None):
        if graph is not None:
            return
        device, definition = context.context().device_name, op_def_registry.get(name)
        if definition is None:  # A `tf.function`.
            if name not in functions:
                functions.add(name)
                found.extend(ops_in(function_named(name).node_def))
            return
        values = dict(zip(attributes[::2], attributes[1::2], strict=True)) if attributes else {}
        typed = [a.name for a in definition.attr if a.type == "type" and a.name in values]
        found.append(Op(name, tuple((attribute, tf.as_dtype(values[attribute])) for attribute in typed), device))
        for attribute in definition.attr:
            if attribute.type == "func":
                function = values[attribute.name]
                found.extend(ops_in(function_named(getattr(function, "name", function)).node_def, device))

    op_callbacks.add_op_callback(note)
    try:
        yield found
    finally:
        op_callbacks.remove_op_callback(note)


def on_devices(found):
    return {op for op in found if op.device.endswith(tuple(STAND_INS))}


def unfit_for_a_gpu(found):
    def is_fit(op):
        if "Dataset" in op.name and op.name not in DATASET_ARGUMENTS:
            return False
        return any(DATASET_ARGUMENTS.get(op.name, set()) <= set(kernel.host_memory_arg) for kernel in op.gpu_kernels)

    return {(op.name, *(dtype.name for _, dtype in op.types)) for op in on_devices(found) if not is_fit(op)}


def read_in_every_way(iterator):
    for read in (iterator.get_next, iterator.get_next_as_optional):
        for wrapped in (read, tf.function(read, autograph=False)):
            iterator.initialize()
            wrapped(), wrapped()


def test_the_audit_finds_a_string_constant_on_a_device():
    @tf.function
    def misplaced():
        with tf.device(STAND_INS[0]):
            return tf.cond(tf.random.uniform([]) < 2, lambda: tf.size(tf.constant("a")), lambda: 0)

    with recorded() as found:
        misplaced()
    assert ("Const", "string") in unfit_for_a_gpu(found)


def test_numbers_are_prefetched_by_ops_that_a_gpu_has():
    dataset = tf.data.Dataset.zip({dtype: rows_of_kind(dtype, 3) for dtype in DEVICE_DTYPES})
    with recorded() as found:
        read_in_every_way(ops.MultiDeviceIterator(dataset, STAND_INS))
    assert {"RemoteCall", "PrefetchDataset", "OptionalGetValue"} <= {op.name for op in on_devices(found)}
    assert unfit_for_a_gpu(found) == set()
    # Anywhere else, the element would be copied there and back.
    assert {op.device[-5:] for op in found if op.name == "OptionalHasValue"} == set(STAND_INS)


def test_the_error_for_an_uneven_end_is_raised_on_the_host():
    dataset = tf.data.Dataset.range(4)
    with recorded() as found, tf.device(STAND_INS[0]):
        read_in_every_way(ops.MultiDeviceIterator(dataset, STAND_INS))
    assert "Assert" in {op.name for op in found} and unfit_for_a_gpu(found) == set()


@pytest.mark.parametrize("kind", HOST_KINDS)
def test_other_elements_stay_on_the_host(kind):
    dataset = tf.data.Dataset.zip(rows_of_kind(kind, 3), rows_of_kind("float32", 3))
    with recorded() as found:
        read_in_every_way(ops.MultiDeviceIterator(dataset, STAND_INS))
    assert "RemoteCall" in {op.name for op in found} and on_devices(found) == set()


def test_a_type_goes_to_a_device_only_if_a_function_there_can_return_it():
    def can_return(dtype):
        return all(Op(name, (("T", dtype),), "").gpu_kernels for name in ("Identity", "_Retval", "StridedSlice"))

    assert {dtype.name for dtype in multi_device._DEVICE_TYPES} == set(DEVICE_DTYPES)
    assert all(map(can_return, multi_device._DEVICE_TYPES)) and not can_return(tf.qint8)


def test_the_function_on_a_device_is_like_tensorflows_own():
    def outline(function):
        definition = function.function_def
        [call] = (node for node in definition.node_def if node.op == "RemoteCall")
        arguments = {argument.name for argument in definition.signature.input_arg}
        return {
            "ops": {node.op for node in definition.node_def} - {"NoOp"},
            "pinned": [node.name for node in definition.node_def if node.device],
            "calls with arguments alone": set(call.input) <= arguments,
            "int32 in device memory": definition.attr["experimental_ints_on_device"].b,
        }

    dataset = rows_of_kind("int32", 2)
    stock = multi_device_iterator_ops.MultiDeviceIterator(dataset, STAND_INS)._prototype_device_datasets[0]._next_func
    with tf.device(STAND_INS[0]):
        _, ours = multi_device._generator_functions.__wrapped__((tf.int32,), ((None, 2),))
    assert outline(ours) == outline(stock)


@pytest.mark.parametrize("scope", [lambda: tf.device(STAND_INS[1]), STRATEGY.scope], ids=["device", "strategy"])
def test_the_pipeline_stays_on_the_host_inside_a_scope(scope):
    dataset = parsed_tfrecords(shards([9]), label="y", batch_size=4)
    with recorded() as found, scope():
        distributed = distribute(dataset, STRATEGY).map(lambda x, y: (x, y + 1)).repeat(2).take(4).prefetch(1)
        assert len(list(distributed)) == len(distributed) == int(distributed.cardinality())
    assert "FlatMapDataset" in {op.name for op in found} and unfit_for_a_gpu(found) == set()


def test_a_prepared_model_and_the_callbacks_add_only_ops_that_a_gpu_has(tmp_path):
    def model(**options):
        with STRATEGY.scope():
            normalizations = [keras.layers.BatchNormalization(dtype=dtype) for dtype in ("float32", "bfloat16")]
            layers = [keras.Input([2]), *normalizations, keras.layers.Dense(1)]
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01, clipnorm=1.0, **options))
            return compiled(keras.Sequential(layers), optimizer=optimizer)

    def data(records):
        return parsed_tfrecords(shards([records]), inputs="x", label="y", batch_size=4, shuffle=False)

    with recorded() as stock:
        outcome(model(), data(8), data(8))
    train, test = distribute(data(9), STRATEGY), distribute(data(9), STRATEGY)
    with recorded() as found:
        outcome(model(gradient_accumulation_steps=2), train, test, callbacks=[Resume(tmp_path, train), InputMonitor()])
    assert {"SelectV2", "StridedSlice", "RealDiv"} <= {op.name for op in on_devices(found)}
    assert unfit_for_a_gpu(found) - unfit_for_a_gpu(stock) == set()


def test_a_prepared_model_on_tensorflows_own_iterator_adds_only_ops_that_a_gpu_has():
    dataset = parsed_tfrecords(shards([8]), label="y", batch_size=4, shuffle=False)
    with STRATEGY.scope():
        models = compiled(Regressor()), prepare_model(compiled(Regressor()))
    unfit = []
    for model in models:
        with recorded() as found:
            model.fit(dataset, verbose=0)
        unfit.append(unfit_for_a_gpu(found))
    assert on_devices(found) and unfit[1] <= unfit[0]
