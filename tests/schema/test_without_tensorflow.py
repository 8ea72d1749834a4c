"""The specs do in NumPy what TensorFlow does, and give users TensorFlow's own classes."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from keras_dsops import ClassLabel, Padded, Schema
from keras_dsops.schema import serialized
from keras_dsops.schema.dtypes import numpy_dtype
from tests.support.records import write

RAGGED = tf.io.RaggedFeature
PROGRAM = """
import sys, keras_dsops as kd
schema = kd.infer_schema(sys.argv[1])
assert kd.Schema.from_json(schema.to_json()) == schema and repr(schema.select("b:mask"))
assert len(kd.verify(sys.argv[1], decode={"t": kd.Tensor("int32", (3,))})) == 1
assert not {"tensorflow", "keras"} & set(sys.modules)
"""


def test_inference_json_and_verify_import_no_framework(tmp_path):
    tensor = tf.io.serialize_tensor([1, 2]).numpy()
    file = write(tmp_path / "a", [{"a": 1, "b": [1.0, 2.0], "t": tensor}, {"a": 2, "b": [1.0]}])
    subprocess.run([sys.executable, "-c", PROGRAM, str(file)], check=True)


@pytest.mark.parametrize(
    "spec",
    [
        tf.io.FixedLenFeature([2], tf.string, [b"a", b"b"]),
        tf.io.FixedLenSequenceFeature([], tf.int64, True, -1),
        tf.io.VarLenFeature(tf.float32),
        tf.io.SparseFeature(["i"], "v", tf.float32, [3]),
        RAGGED(tf.int64, "v", [RAGGED.RowLengths("n"), RAGGED.UniformRowLength(2)], tf.int64),
        Padded(4, of=tf.io.FixedLenSequenceFeature([], tf.int64, True)),
        ClassLabel(["a"], of=tf.io.FixedLenFeature([], tf.string)),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_schema_gives_back_what_it_was_given(spec):
    found = Schema.from_json(Schema({"a": spec}).to_json())["a"]
    assert type(found) is type(spec) and repr(found) == repr(spec)


def forms_of(dtype):
    """With its values as content or in a field, with too few or too many, and with content of the wrong size."""
    values = np.array([b"a", b"", b"c" * 200], object) if dtype == "string" else np.array([1, 0, 3]).astype(dtype)
    yield tf.io.serialize_tensor(values).numpy()
    for size in (0, 1, 3):
        proto = tf.make_tensor_proto(values[2:], shape=[1])
        proto.tensor_shape.dim[0].size = size
        yield proto.SerializeToString()
    empty = tensor_pb2.TensorProto(dtype=proto.dtype, tensor_shape=proto.tensor_shape)
    for content in (b"", b"\1\0\2abc", b"\1\0\1", bytes(5)):
        empty.tensor_content = content
        yield empty.SerializeToString()


@pytest.mark.parametrize("dtype", [dtype for dtype in serialized.SERIALIZABLE if "float8" not in dtype])
def test_serialized_tensors_are_read_as_tensorflow_reads_them(dtype):
    for value in forms_of(dtype):
        try:
            expected = tf.io.parse_tensor(value, dtype).numpy().tolist()
        except tf.errors.InvalidArgumentError:
            expected = None
        found = serialized.parse(value, numpy_dtype(dtype))
        assert (found if found is None else found.tolist()) == expected, value
    if dtype != "string":
        array = np.ones((2, 3), dtype)
        value = serialized.serialize(array)
        assert serialized.is_tensor_proto(value)
        assert tf.io.parse_tensor(value, dtype).numpy().tolist() == array.tolist()
