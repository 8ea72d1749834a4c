"""The parsing layer."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from keras_dsops import Image, Tensor
from keras_dsops.layers import ParseExample
from tests.support.datasets import first, plain
from tests.support.paths import FIXTURES
from tests.support.processes import run_python
from tests.support.records import example, write
from tests.support.samples import SCHEMA, every_kind

io = tf.io


KINDS = [every_kind(0), every_kind(1)]


def test_the_layer_equals_the_pipeline_before_and_after_saving(tmp_path):
    expected = first(write(tmp_path / "a", KINDS), SCHEMA)
    assert (expected["gap"], expected["padded"]) == ([b"\xfe\0", b"\xff"], [[1.5, -1], [1.5, 1.5]])
    records = keras.Input((), dtype="string")
    model = keras.Model(records, ParseExample(SCHEMA)(records))
    assert model.output["photo"].shape == (None, 2, 2, 3) and model.output["at"].sparse and model.output["value"].ragged
    model.save(tmp_path / "model.keras")
    loaded = [
        keras.saving.load_model(path, safe_mode=True)
        for path in (tmp_path / "model.keras", FIXTURES / "parse-example-v1.keras")
    ]
    results = [each(tf.constant(KINDS)) for each in (model, *loaded)]
    results += tf.data.Dataset.from_tensors(KINDS).map(ParseExample(SCHEMA))
    assert [tf.nest.map_structure(plain, result) for result in results] == [expected] * 4


@pytest.mark.parametrize("imports", ["keras, keras_dsops", "keras_dsops.layers, keras"])
def test_a_model_trains_on_raw_records_and_loads_in_a_new_process(tmp_path, imports):
    records = keras.Input((), dtype="string")
    model = keras.Model(
        records, layers.Dense(1)(ParseExample({"x": io.FixedLenFeature([2], tf.float32)})(records)["x"])
    )
    model.compile("sgd", "mse")
    losses = model.fit(
        tf.data.Dataset.from_tensors(([example({"x": [1.0, 2.0]})], [9.0])), epochs=3, verbose=0
    ).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    script = f"import sys, {imports}; print(list(keras.saving.load_model(sys.argv[1]).layers[1].schema))"
    assert run_python("-c", script, tmp_path / "model.keras") == "['x']\n"


@pytest.mark.parametrize("feature", [Image(), Tensor("uint8", (2,))])
def test_the_layer_needs_what_data_would_tell(feature):
    with pytest.raises(ValueError, match="no data to tell it from"):
        ParseExample({"a": feature})


def test_the_layer_keeps_a_static_batch_size(tmp_path):
    file = write(tmp_path / "a", [every_kind(1)] * 2)
    batches = tf.data.TFRecordDataset(str(file)).batch(2, drop_remainder=True).map(ParseExample(SCHEMA))
    assert {spec.shape[0] for spec in batches.element_spec.values() if isinstance(spec, tf.TensorSpec)} == {2}
