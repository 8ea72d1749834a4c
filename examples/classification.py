"""Classifies scikit-learn's handwritten digits, stored as PNGs with their names, with random crops and MixUp."""

import tempfile

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

import keras_dsops

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

keras.utils.set_random_seed(0)
digits = load_digits()
pictures = tf.io.encode_png((digits.images[..., None] * 15).astype("uint8"))

with tempfile.TemporaryDirectory() as directory:
    keras_dsops.write_tfrecords(directory, {"image": pictures, "name": [NAMES[digit] for digit in digits.target]})

    features = {
        "image": keras_dsops.Image(12, channels=1, random_crop=0.8, prescale=12),
        "name": keras_dsops.ClassLabel(one_hot=True),
    }
    train, test = keras_dsops.parsed_tfrecords(
        directory,
        features,
        inputs="image",
        label="name",
        augment=layers.MixUp(),
        cache=True,
        validation_split=0.2,
        subset="both",
    )
    hidden = [layers.Rescaling(1 / 255), layers.Conv2D(32, 3, activation="relu"), layers.Flatten()]
    model = keras.Sequential([train.keras_inputs(), *hidden, layers.Dense(len(train.class_names), "softmax")])
    model.compile(keras.optimizers.Adam(0.005), "categorical_crossentropy", metrics=["accuracy"])
    model.fit(train, epochs=10, verbose=2)
    print(f"classes: {train.class_names}")
    print(f"accuracy: {model.evaluate(test, verbose=0)[1]:.3f}")
