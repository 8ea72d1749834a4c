"""Trains on all of this machine's GPUs, or on two logical CPUs if it has none."""

import tempfile

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_dsops

kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
if kind == "CPU":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices(kind))

with strategy.scope():
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    keras_dsops.prepare_model(model)

with tempfile.TemporaryDirectory() as directory:
    digits = load_digits()
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train, test = keras_dsops.parsed_tfrecords(
        directory, inputs="pixels", label="digit", batch_size=128, validation_split=0.2, subset="both"
    )
    model.fit(keras_dsops.distribute(train, strategy), epochs=5, verbose=2)
    print(f"accuracy: {model.evaluate(keras_dsops.distribute(test, strategy), verbose=0)[1]:.3f}")
