"""A model meets only data that means what its training data meant."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import ClassLabel, Padded, export, parsed_tfrecords
from tests.support.records import write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
layers = keras.layers


@pytest.fixture
def classes(tmp_path):
    def opened(names, features=None, role="label"):
        file = write(tmp_path / names, [{"x": [1.0, 2.0], "kind": name.encode()} for name in names])
        selectors = {"inputs": "x", "label": "kind"} if role == "label" else {"inputs": ["kind"], "label": "x"}
        return parsed_tfrecords(file, features or {"kind": ClassLabel()}, shuffle=False, **selectors)

    return opened


def trained(dataset, outputs=3, loss="sparse_categorical_crossentropy"):
    model = keras.Sequential([dataset.keras_inputs(), layers.Dense(outputs, "softmax")])
    model.compile("sgd", loss, run_eagerly=True)
    model.fit(dataset, verbose=0)
    return model


def test_classes_that_are_numbered_otherwise(classes):
    model = trained(train := classes("abc"))
    for dataset in (classes("ab"), classes("bc", train.schema)):
        model.evaluate(dataset, verbose=0)
    model.predict(classes("bc"), verbose=0)
    for method in (model.evaluate, model.fit, lambda data, **_: model.fit(train, validation_data=data)):
        with pytest.raises(ValueError, match=r"trained on the classes 'a', 'b', 'c'.*numbers 'b', 'c'.*train\.schema"):
            method(classes("bc"), verbose=0)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(classes("xyz"), verbose=0)
    with pytest.raises(ValueError, match="trained on the classes 'x'"):
        model.evaluate(train, verbose=0)


def test_the_classes_of_an_input(classes, tmp_path):
    model, other = trained(classes("abc", role="input"), 2, "mse"), classes("bc", role="input")
    with pytest.raises(ValueError, match=r"In x\[:, 0\], the model was trained"):
        model.predict(other, verbose=0)
    with pytest.raises(ValueError, match="was trained on"):
        export(model, tmp_path / "served", other)


def test_a_saved_model_keeps_them(classes, tmp_path):
    model, path = trained(train := classes("abc")), tmp_path / "model.keras"
    for _ in range(2):
        model.save(path)
        model = keras.saving.load_model(path)
        with pytest.raises(ValueError, match="trained on other classes"):
            model.evaluate(classes("abd"), verbose=0)
        model.fit(train, verbose=0)
    assert model.optimizer.name.count("classes") == 1
    assert b"keras_dsops" not in zipfile.ZipFile(path).read("config.json")
    (bare := keras.saving.load_model(path, compile=False)).compile("sgd", "sparse_categorical_crossentropy")
    bare.evaluate(classes("bc", train.schema), verbose=0)
    with pytest.raises(ValueError, match="has 3 classes, but this data has only 'b', 'c'"):
        bare.evaluate(classes("bc"), verbose=0)


def test_a_vector_that_is_too_short(tmp_path):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    rows = [{"x": [1.0, 2.0, 3.0], "y": 0.0}, {"x": [1.0, 2.0], "y": 0.0}]
    train = parsed_tfrecords(write(tmp_path / "train", rows[:1]), inputs="x", label="y")
    file, options = write(tmp_path / "test", rows), {"inputs": "x", "label": "y", "shuffle": False}
    (fitted := Subclassed()).compile("sgd", "mse")
    fitted.fit(train, verbose=0)
    for model in (fitted, keras.Sequential([keras.Input((3,)), layers.Dense(1)])):
        with pytest.raises(ValueError, match=r"'x' varies in length, but the model takes 3 values.*Padded\(3\)"):
            model.predict(parsed_tfrecords(file, **options), verbose=0)
        assert len(model.predict(parsed_tfrecords(file, {"x": Padded(3)}, **options), verbose=0)) == 2
    with pytest.raises(ValueError, match="the model takes 3 values"):
        parsed_tfrecords(file, transform=train.adapt(layers.Normalization()), **options)


def test_tokens_may_be_of_any_length_for_a_model_that_its_first_batch_has_built(tmp_path):
    dataset = parsed_tfrecords(write(tmp_path / "a", [{"x": [1] * n, "y": 0.0} for n in (2, 3)]), inputs="x", label="y")
    model = keras.Sequential([layers.Embedding(2, 2, mask_zero=True), layers.GlobalAveragePooling1D()])
    model(np.ones((1, 2)))
    model.compile("sgd", "mse")
    assert np.isfinite(model.evaluate(dataset, verbose=0))


WORDS = {"vocabulary": ["a", "b"]}


def chained(first, second):
    return lambda x: second(first(x))


@pytest.mark.parametrize(
    ("name", "make", "fix"),
    [
        ("words", lambda: layers.StringLookup(**WORDS, output_mode="multi_hot"), "mask_token=''"),
        ("words", lambda: layers.StringLookup(**WORDS, output_mode="count", mask_token=""), None),
        ("words", lambda: layers.StringLookup(**WORDS), None),
        ("words", lambda: layers.StringLookup(**WORDS, num_oov_indices=0), "mask_token=''"),
        ("words", lambda: chained(tf.strings.lower, layers.Hashing(1000)), "mask_value=''"),
        ("words", lambda: layers.Hashing(1000, mask_value=""), None),
        ("words", lambda: chained(layers.StringLookup(**WORDS), layers.CategoryEncoding(3)), "ClassLabel"),
        ("words", lambda: chained(lambda x: tf.ragged.boolean_mask(x, x != ""), layers.Hashing(9)), None),
        ("ids", lambda: layers.IntegerLookup(vocabulary=[0, 1], output_mode="multi_hot"), r"mask_token=0.*value=-1"),
        ("ids", lambda: layers.IntegerLookup(vocabulary=[1], output_mode="multi_hot", mask_token=0), None),
    ],
)
def test_padding_reaches_no_layer_that_would_take_it_for_a_value(tmp_path, name, make, fix):
    file = write(tmp_path / "a", [{"words": [b"a"] * n, "ids": [1] * n} for n in (1, 3)])
    if fix:
        with pytest.raises(ValueError, match=f"padding of '{name}'.*{fix}"):
            parsed_tfrecords(file, inputs=name, transform=make())
        return
    options = {"inputs": name, "transform": make(), "shuffle": False}
    alone, together = (next(iter(parsed_tfrecords(file, batch_size=size, **options)))[0].numpy() for size in (1, 2))
    assert np.trim_zeros(alone, "b").tolist() == np.trim_zeros(together, "b").tolist()
