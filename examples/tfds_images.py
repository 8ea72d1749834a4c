"""Classifies images from TensorFlow Datasets: MNIST, or with --offline, scikit-learn's digits."""

import sys
import tempfile

import keras
import tensorflow_datasets as tfds
from sklearn.datasets import load_digits

import keras_dsops


def prepare_digits(directory):
    digits = load_digits()
    images = (digits.images[..., None] * 15).astype("uint8")
    examples = [(key, {"image": image, "label": digits.target[key]}) for key, image in enumerate(images)]
    features = {"image": tfds.features.Image(shape=(8, 8, 1)), "label": tfds.features.ClassLabel(num_classes=10)}
    return tfds.dataset_builders.store_as_tfds_dataset(
        "digits", "1.0.0", tfds.features.FeaturesDict(features), {"train": examples}, data_dir=directory
    )


with tempfile.TemporaryDirectory() as directory:
    source = prepare_digits(directory) if "--offline" in sys.argv else "mnist"
    train, test = keras_dsops.from_tfds(source, ["train[:80%]", "train[80%:]"], inputs="image", label="label")

    layers = keras.layers
    hidden = [layers.Rescaling(1 / 255), layers.Conv2D(16, 3, activation="relu"), layers.Flatten()]
    model = keras.Sequential([train.keras_inputs(), *hidden, layers.Dense(len(train.class_names), "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train, epochs=5, verbose=2)
    print(f"accuracy: {model.evaluate(test, verbose=0)[1]:.3f}")
