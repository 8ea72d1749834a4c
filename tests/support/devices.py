import itertools
from unittest import mock

import tensorflow as tf

_KEY_BASES = itertools.count(100_000, 100_000)
DEVICE_DTYPES = [
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]


HOST_KINDS = ["string", "ragged", "ragged strings", "sparse", "qint8"]


def use_logical_cpus(count):
    """A process can set its devices up only once, so there are always four. This names the first `count`."""
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    return [f"CPU:{number}" for number in range(count)]


def mirrored_on(devices):
    """Strategies on different devices can share a process only if their collective ops have different keys."""
    with mock.patch.object(tf.distribute.MirroredStrategy, "_collective_key_base", next(_KEY_BASES)):
        return tf.distribute.MirroredStrategy(devices)


def rows_of_kind(kind, count):
    """Batches of one row, which hold a dtype or one of HOST_KINDS."""
    convert = {
        "string": tf.strings.as_string,
        "ragged": tf.RaggedTensor.from_tensor,
        "ragged strings": lambda rows: tf.RaggedTensor.from_tensor(tf.strings.as_string(rows)),
        "sparse": tf.sparse.from_dense,
        "qint8": lambda rows: tf.bitcast(tf.cast(rows, tf.int8), tf.qint8),
    }.get(kind, lambda rows: tf.cast(rows, kind))
    return tf.data.Dataset.range(2 * count).batch(2, drop_remainder=True).batch(1).map(convert)
