"""A `Tensor`'s default fills and pads alike in every encoding, and wherever records are parsed."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Tensor, export, parsed_tfrecords
from keras_dsops.layers import ParseExample
from tests.support.records import example, sequence_example, write

ENCODINGS = {
    "int64_list": lambda values: values,
    "float_list": lambda values: np.array(values, float),
    "raw": lambda values: np.array(values, "int16").tobytes(),
    "serialized": lambda values: tf.io.serialize_tensor(tf.constant(values, tf.int16)).numpy(),
}
RAW, PROTO = ENCODINGS["raw"], ENCODINGS["serialized"]


def varying(shape=(None,)):
    return Tensor("int16", shape, default_value=-1)


def in_context(*values):
    return [example({"id": 0, "t": value}) for value in values]


def in_steps(*values):
    return [sequence_example({"id": 0}, {} if steps is None else {"t": steps}) for steps in values]


CASES = {
    **{
        name: (in_context(encode([0, 1]), encode([2]), None), varying(), [[0, 1], [2, -1], [-1, -1]])
        for name, encode in ENCODINGS.items()
    },
    "rows": (in_context([0, 1, 2, 3], None), varying((None, 2)), [[[0, 1], [2, 3]], [[-1, -1]] * 2]),
    "always two": (in_context([RAW(0), RAW(1)], None), varying(()), [[0, 1], [-1, -1]]),
    "any number": (in_context([PROTO(0), PROTO(1)], PROTO(2), None), varying(()), [[0, 1], [2, -1], [-1, -1]]),
    "two that vary": (in_context([RAW([0, 1]), RAW([2])], None), varying(), [[[0, 1], [2, -1]], [[-1, -1]] * 2]),
    "steps": (in_steps([0, 1], [None], None), varying(), [[0, 1], [-1, -1], [-1, -1]]),
    "steps of bytes": (in_steps([RAW(0)], [None], None), varying(()), [[0], [-1], [-1]]),
    "steps that vary": (in_steps([[0, 1], [2]], None), varying((None, None)), [[[0, 1], [2, -1]], [[-1, -1]] * 2]),
}


@pytest.mark.parametrize(("records", "spec", "expected"), CASES.values(), ids=CASES)
def test_the_default_fills_and_pads(tmp_path, records, spec, expected):
    file = write(tmp_path / "a", records)
    for cache in (False, True):
        dataset = parsed_tfrecords(file, {"t": spec}, inputs="t", shuffle=False, cache=cache)
        assert next(iter(dataset)).numpy().tolist() == expected
    layer = ParseExample.from_config(ParseExample(dataset.schema).get_config())
    assert layer.call(records)["t"].numpy().tolist() == expected
    alone = layer.call(records[-1:])["t"].numpy()
    assert alone.size and (alone == -1).all()


def test_an_exported_model_agrees(tmp_path):
    records, spec, expected = CASES["raw"]
    dataset = parsed_tfrecords(write(tmp_path / "a", records), {"t": spec}, inputs="t")
    inputs = dataset.keras_inputs()
    export(keras.Model(inputs, keras.layers.Identity()(inputs)), tmp_path / "model", dataset)
    served = tf.saved_model.load(tmp_path / "model")
    assert served.serve(records).numpy().tolist() == expected
    assert served.serve(records[-1:]).numpy().tolist() == [[-1]]


@pytest.mark.parametrize(("dtype", "default"), [("uint8", -1), ("int32", 0.5), ("int64", float("nan"))])
def test_a_default_that_the_dtype_cannot_hold(dtype, default):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        Tensor(dtype, (None,), default_value=default)
