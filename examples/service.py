"""Trains through a tf.data service on this machine.

TensorFlow's servers let anyone who can reach this machine run code on it, so this needs the argument
--allow-unauthenticated-access. docs/service.md shows how to confine them.
"""

import sys
import tempfile

import keras
from sklearn.datasets import load_digits

import keras_dsops

digits = load_digits()
allowed = "--allow-unauthenticated-access" in sys.argv

with (
    tempfile.TemporaryDirectory() as directory,
    keras_dsops.service.local_cluster(workers=2, allow_unauthenticated_access=allowed) as cluster,
):
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train = keras_dsops.parsed_tfrecords(directory, inputs="pixels", label="digit", service=cluster.address)
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    print(f"accuracy: {model.fit(train, epochs=3, verbose=2).history['accuracy'][-1]:.3f}")
