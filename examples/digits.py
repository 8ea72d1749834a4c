"""Writes scikit-learn's handwritten digits as TFRecords, trains on them, and prints the accuracy."""

import tempfile

import keras
from sklearn.datasets import load_digits

import keras_dsops

keras.utils.set_random_seed(0)
digits = load_digits()

with tempfile.TemporaryDirectory() as directory:
    columns = {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target}
    keras_dsops.write_tfrecords(f"{directory}/digits", columns, num_shards=4)

    train, test = keras_dsops.parsed_tfrecords(
        f"{directory}/digits-*", inputs="pixels", label="digit", validation_split=0.2, subset="both"
    )
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train, epochs=15, verbose=2)
    print(f"accuracy: {model.evaluate(test, verbose=0)[1]:.3f}")
