"""What is read from a serialized tensor without TensorFlow, against TensorFlow."""

import subprocess
import sys

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2, types_pb2

from keras_dsops.records.tensor_protos import declared_by
from tests.support.records import write


def test_each_dtype_has_tensorflows_name_and_size():
    for number in set(types_pb2.DataType.values()) & set(range(1, 33)) - {types_pb2.DT_STRING}:
        proto = tensor_pb2.TensorProto(dtype=number, tensor_shape=tf.TensorShape([100, 3]).as_proto())
        dtype = tf.as_dtype(number)
        assert declared_by(proto.SerializeToString()) == (dtype.name, (100, 3), 300 * max(dtype.size, 1))


def test_a_whole_tensor_is_not_filled_and_other_bytes_declare_nothing():
    assert declared_by(tf.io.serialize_tensor([[b"a", b"b"]]).numpy()) == ("string", (1, 2), 0)
    assert [declared_by(other) for other in (b"", b"\x08\x63", b"\x08\x01\x12\x09")] == [None] * 3


def test_indexing_imports_no_tensorflow(tmp_path):
    path = write(tmp_path / "a", [{"x": 1}])
    code = f"""
import sys, keras_dsops, keras_dsops.records.extraction
assert keras_dsops.build_index({str(path)!r}) == 1
assert not {{"tensorflow", "keras", "aiohttp", "psutil"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
