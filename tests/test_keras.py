"""The parsing layer, preprocessing, export, and TF Metadata schemas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from keras_dsops import Image, Schema, Tensor, export, infer_schema, parsed_tfrecords
from keras_dsops.layers import ParseExample
from tests.support import CORPUS, FIXTURES, example, ids, last_json, needs_corpus, run_python, sequence_example, write
from tests.test_features import first
from tests.test_ops import plain
from tests.test_records import encoded, picture

pytestmark = pytest.mark.filterwarnings("ignore:Missing from some")
io, layers = tf.io, keras.layers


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


KINDS = [every_kind(0), every_kind(1)]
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


def test_a_model_trains_on_raw_records_and_loads_after_a_bare_import(tmp_path):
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
    script = "import sys, keras_dsops, keras; print(list(keras.saving.load_model(sys.argv[1]).layers[1].schema))"
    assert run_python("-c", script, tmp_path / "model.keras") == "['x']\n"


@pytest.mark.parametrize("feature", [Image(), Tensor("uint8", (2,))])
def test_the_layer_needs_what_data_would_tell(feature):
    with pytest.raises(ValueError, match="no data to tell it from"):
        ParseExample({"a": feature})


@pytest.fixture
def table(tmp_path):
    rows = [
        {
            "id": n,
            "size": n / 2 if n % 5 else None,
            "city": [b"Oslo", b"Bern", None][n % 3],
            "day": n % 7,
            "y": float(n % 2),
        }
        for n in range(60)
    ]
    return write(tmp_path / "table", rows), [example({k: v for k, v in row.items() if k != "y"}) for row in rows]


@pytest.mark.filterwarnings("error:The structure of")
def test_keras_inputs_match_x(tmp_path):
    dataset = parsed_tfrecords(write(tmp_path / "a", [{"a/b": [1.0, 2.0], "a_b": [3.0, 4.0], "y": 1.0}]), label="y")
    inputs = dataset.keras_inputs()
    model = keras.Model(inputs, inputs["a/b"] * 10 + inputs["a_b"])
    assert model.predict(dataset, verbose=0).tolist() == [[13, 24]]


def test_adapt(table):
    dataset, twin = (
        parsed_tfrecords(table[0], label="y", seed=0, inputs={"a": "id", "city": "city", "day": "day"}) for _ in "12"
    )
    scaling = dataset.adapt(layers.Normalization(), ["id", "day"])
    np.testing.assert_allclose(np.ravel(scaling.mean), [29.5, np.mean(np.arange(60) % 7)], rtol=1e-6)
    [scaled] = parsed_tfrecords(
        table[0], inputs="id", batch_size=60, transform=dataset.adapt(layers.Normalization(), "id")
    )
    np.testing.assert_allclose([np.mean(scaled), np.std(scaled)], [0, 1], atol=1e-5)
    assert set(dataset.adapt(layers.StringLookup(), "city").get_vocabulary()) == {"[UNK]", "", "Oslo", "Bern"}
    assert set(dataset.adapt(layers.TextVectorization(), "city").get_vocabulary()) == {"[UNK]", "", "oslo", "bern"}
    space = dataset.adapt(
        keras.utils.FeatureSpace({"a": "float_normalized", "city": "string_categorical", "day": "float"})
    )
    assert next(iter(dataset.map(lambda x, _: space(x)))).shape == (32, 6)
    next(iter(twin))
    assert ids(dataset) == ids(twin)
    with pytest.raises(ValueError, match="one tensor"):
        dataset.adapt(layers.StringLookup())


def test_feature_space(table):
    space = parsed_tfrecords(table[0], label="y").feature_space()
    [(x, _)] = parsed_tfrecords(table[0], label="y", batch_size=60, transform=space)
    assert x.shape == (60, 4 + 8 + 1 + 1)
    np.testing.assert_allclose([np.mean(x[:, -2:], 0), np.std(x[:, -2:], 0)], [[0, 0], [1, 1]], atol=1e-5)


SERVE = """
import json, sys
sys.modules["keras_dsops"] = None
import tensorflow as tf
answers = []
for path in sys.argv[1:]:
    loaded = tf.saved_model.load(path)
    records = tf.constant(list(tf.data.TFRecordDataset(path + ".requests").as_numpy_iterator()))
    [answer] = loaded.signatures["serving_default"](examples=records).values()
    answers.append(answer.numpy().tolist())
print(json.dumps(answers))
"""


def test_exported_models_answer_as_predict_does_without_this_package(tmp_path, table):
    file, requests = table
    plain_table = parsed_tfrecords(file, label="y")
    lookup = plain_table.adapt(layers.StringLookup(output_mode="one_hot"), "city")
    photos = [{"photo/jpeg": encoded(picture(9 + 20 * n, 40, (50 * n, 9, 9)), "JPEG")} for n in range(5)]
    write(tmp_path / "photos", [photo | {"y": 1.0} for photo in photos])
    cases = [
        (file, requests, {"transform": plain_table.feature_space()}),
        (
            file,
            requests,
            {
                "inputs": {"n": ["id", "size"], "c": "city"},
                "transform": lambda x: tf.concat([x["n"] / 50, tf.cast(lookup(x["c"]), "float32")], 1),
            },
        ),
        (
            tmp_path / "photos",
            photos,
            {
                "features": {"photo/jpeg": Image(8, resize="crop")},
                "inputs": "photo/jpeg",
                "transform": layers.Rescaling(1 / 255),
            },
        ),
    ]
    expected = []
    for number, (files, records, keywords) in enumerate(cases):
        dataset = parsed_tfrecords(files, label="y", shuffle=False, **keywords)
        model = keras.Sequential([layers.Flatten(), layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
        model.fit(dataset, verbose=0)
        export(model, tmp_path / f"{number}", dataset)
        write(tmp_path / f"{number}.requests", records)
        expected.append(model.predict(dataset, verbose=0))
    for found, wanted in zip(last_json(run_python("-c", SERVE, *(tmp_path / n for n in "012"))), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@needs_corpus
def test_taxi_from_files_to_an_exported_model(tmp_path):
    files = CORPUS / "taxi-raw" / "Split-train"
    space = parsed_tfrecords(files, label="tips").feature_space()
    train = parsed_tfrecords(files, label="tips", transform=space, batch_size=128)
    model = keras.Sequential([layers.Dense(64, "relu"), layers.Dense(1)])
    model.compile("adam", "mse", metrics=["r2_score"])
    score = model.fit(train, epochs=5, verbose=0).history["r2_score"][-1]
    export(model, tmp_path, train)

    unlabelled = tf.data.TFRecordDataset(sorted(map(str, (CORPUS / "taxi-unlabelled").iterdir())), "GZIP").batch(410)
    served = tf.saved_model.load(tmp_path)
    tips = served.serve(next(iter(unlabelled)))
    print(f"taxi: R2 {score:.2f}")
    assert score > 0.4 and tips.shape == (410, 1) and np.isfinite(tips).all()


METADATA = """
feature { name: "id" type: INT presence { min_fraction: 1.0 min_count: 1 } shape { dim { size: 1 } } }
feature { name: "grid" type: FLOAT presence { min_fraction: 1.0 } shape { dim { size: 2 } dim { size: 1 } } }
feature { name: "city" type: BYTES value_count { min: 1 max: 1 } presence { min_count: 1 } domain: "city" }
feature { name: "tags" type: INT value_count { min: 1 } }
feature { name: "old" type: INT lifecycle_stage: DEPRECATED }
feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "steps" type: INT } } }
string_domain { name: "city" value: "Zürich" }
"""


def test_tf_metadata_schemas(tmp_path):
    (tmp_path / "schema.pbtxt").write_text(METADATA, "utf-8-sig", newline="\r\n")
    (tmp_path / "schema.pb").write_bytes(text_format.Parse(METADATA, schema_pb2.Schema()).SerializeToString())
    schema = Schema.load(tmp_path / "schema.pbtxt")
    assert schema == Schema.load(tmp_path / "schema.pb")
    file = write(tmp_path / "a", [sequence_example({"id": 1, "grid": [1.0, 2.0], "tags": [3, 4]}, {"steps": [5]})])
    assert first(file, schema) == {"id": [1], "grid": [[[1], [2]]], "city": [b""], "tags": [[3, 4]], "steps": [[[5]]]}
    (tmp_path / "bad.pbtxt").write_text("feature {")
    with pytest.raises(ValueError, match=r"bad\.pbtxt.*not a TF Metadata schema"):
        Schema.load(tmp_path / "bad.pbtxt")


@needs_corpus
def test_a_real_tf_metadata_schema():
    train = CORPUS / "iris-scio" / "train"
    assert first(train, Schema.load(train / "_inferred_schema.pb")) == first(train, infer_schema(train))


def test_feature_space_names_a_column_with_nan(tmp_path):
    with pytest.raises(ValueError, match="'v' holds NaN"):
        parsed_tfrecords(write(tmp_path / "a", [{"v": float("nan")}])).feature_space()


def test_the_layer_keeps_a_static_batch_size(tmp_path):
    file = write(tmp_path / "a", [every_kind(1)] * 2)
    batches = tf.data.TFRecordDataset(str(file)).batch(2, drop_remainder=True).map(ParseExample(SCHEMA))
    assert {spec.shape[0] for spec in batches.element_spec.values() if isinstance(spec, tf.TensorSpec)} == {2}
