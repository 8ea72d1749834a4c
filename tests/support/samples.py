"""Pictures, and records with every kind of feature."""

import numpy as np
import PIL.Image
import tensorflow as tf

from keras_dsops import Image, Schema, Tensor
from tests.support.pictures import encoded
from tests.support.records import example, sequence_example

io = tf.io


SEQUENCES = [
    sequence_example({"id": 0, "gap": None}, {"one": [1, 2], "two": [[1.0, 2.0]], "any": [[b"a"], [b"b", b"c"], None]}),
    sequence_example({"id": 1, "gap": 3}, {"one": [], "two": [[3.0, 4.0], [5.0, 6.0]]}),
]


def picture(height, width, colour=(200, 100, 50)):
    return PIL.Image.new("RGB", (width, height), colour)


def folder(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


MIXED_RECORDS = [
    example({"b": [1, 2], "é": [b"x", b"y"], "Z": 0.5, "a": [1.0, 2.0, 3.0, 4.0], "at": [4, 1], "rows": [1, 1]}),
    example({"b": [3, 4], "é": None, "at": [0, 2], "rows": [2]}),
]


def every_kind(number):
    context = {
        "a/scalar": number,
        "gap": b"\xff" if number else None,
        "padded": [1.5] * (number + 1),
        "at": [number],
        "value": [2.0],
        "photo": encoded(picture(3 + number, 4), "PNG"),
        "raw": np.float64([number, 0.1]).tobytes(),
        "flat": [1, 2, 3, 4],
        "proto": io.serialize_tensor(tf.range(number + 1)).numpy(),
    }
    return sequence_example(context, {"steps": [[number] * 2] * number, "lists": [[1], [2, 3]]})


SCHEMA = Schema(
    {
        "a/scalar": io.FixedLenFeature([], tf.int64),
        "gap": io.FixedLenFeature([], tf.string, b"\xfe\0"),
        "padded": io.FixedLenSequenceFeature([], tf.float32, True, -1.0),
        "at": io.VarLenFeature(tf.int64),
        "sparse": io.SparseFeature("at", "value", tf.float32, 3),
        "value": io.RaggedFeature(tf.float32),
        "photo": Image(2),
        "raw": Tensor("float64", (2,), "raw"),
        "flat": Tensor("uint8", (2, 2), "int64_list"),
        "proto": Tensor("int32", (None,), "serialized"),
        "steps": io.FixedLenSequenceFeature([2], tf.int64, True),
        "lists": Tensor("int64", (None, None), "int64_list"),
    },
    feature_lists=["steps", "lists"],
)
