"""A table with strings and missing values, from inference to an exported model. The data is made up."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import keras_dsops


def trips(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        miles, payment = np.float32(rng.exponential(4)), rng.choice(["card", "cash", None])
        yield {
            "miles": miles,
            "payment": payment,
            "hour": rng.integers(24),
            "tipped": int(payment == "card" and miles > 2),
        }


with tempfile.TemporaryDirectory() as directory:
    files = keras_dsops.write_tfrecords(f"{directory}/trips", trips(3000))
    print(keras_dsops.infer_schema(files))

    space = keras_dsops.parsed_tfrecords(files, label="tipped").feature_space()
    train = keras_dsops.parsed_tfrecords(files, label="tipped", transform=space)
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(train, epochs=3, verbose=2).history

    keras_dsops.export(model, f"{directory}/serving", train)
    served = tf.saved_model.load(f"{directory}/serving")
    print(served.signatures["serving_default"](examples=next(iter(tf.data.TFRecordDataset(files).batch(3)))))
    print(f"accuracy: {history['accuracy'][-1]:.3f}")
