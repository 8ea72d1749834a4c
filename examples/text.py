"""Tells which of two standard-library modules a line of documentation comes from."""

import decimal
import pydoc
import tempfile
import threading

import keras

import keras_dsops

texts = [pydoc.plaintext.document(module) for module in (decimal, threading)]
lines = [
    {"text": line, "module": n} for n, text in enumerate(texts) for line in text.split("\n") if len(line.split()) > 5
]

with tempfile.TemporaryDirectory() as directory:
    keras_dsops.write_tfrecords(directory, lines)
    words = keras_dsops.parsed_tfrecords(directory, inputs="text").adapt(keras.layers.TextVectorization(2000))
    train = keras_dsops.parsed_tfrecords(directory, inputs="text", label="module", transform=words)

    layers = keras.layers
    model = keras.Sequential(
        [layers.Embedding(2000, 16, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")]
    )
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    print(f"training accuracy: {model.fit(train, epochs=5, verbose=2).history['accuracy'][-1]:.3f}")
