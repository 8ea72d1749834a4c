"""Small files that stand for much memory, and records of very many values."""

import tensorflow as tf


def field(number, data):
    size, digits = len(data), []
    while size >= 128:
        size, digits = size >> 7, [*digits, size & 127 | 128]
    return bytes([number << 3 | 2, *digits, size]) + data


def record(name, value, is_list=False):
    """`value` is a serialized Feature or FeatureList. Protobuf would take minutes to build these."""
    return field(1 + is_list, field(1, field(1, name.encode()) + field(2, value)))


def integers(count):
    return record("v", field(3, field(1, b"\1" * count)))


def strings(count):
    return record("v", field(1, field(1, b"") * count))


def steps(count):
    return record("v", field(1, field(3, field(1, b"\1"))) * count, is_list=True)


def filled(shape, value=1.0):
    """A serialized tensor that stores one value."""
    proto = tf.make_tensor_proto(value)
    proto.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    return proto.SerializeToString()
