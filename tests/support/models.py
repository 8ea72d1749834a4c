"""Small models, and what they saw and learnt."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import parsed_tfrecords
from tests.support.records import numbered_row, shards

HAS_NEWEST_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
needs_newest_keras = pytest.mark.skipif(not HAS_NEWEST_KERAS, reason="needs Keras 3.16")


class Seen:
    """Ids that went through `note`, in any replica."""

    def __init__(self):
        self.ids = []

    def note(self, ids):
        tf.numpy_function(lambda values: self.ids.extend(values.tolist()), [ids], [])

    def take(self):
        ids, self.ids = self.ids, []
        return ids


class Regressor(keras.Model):
    def __init__(self, note=None, **keywords):
        super().__init__(**keywords)
        self.note = note
        start = keras.initializers.Constant(0.3)
        self.dense = keras.layers.Dense(1, kernel_initializer=start, kernel_regularizer=keras.regularizers.L2(0.01))

    def call(self, x):
        if self.note:
            self.note(x["id"])
        return self.dense(x["x"] / 10)


class Words(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))

    def call(self, x):
        counts = [tf.strings.length(x["word"]), x["list"].row_lengths(), tf.sparse.reduce_sum(x["sparse"], 1)]
        return self.dense(tf.reshape(tf.stack([tf.cast(count, "float32") for count in counts], 1), [-1, 3]))


def words():
    files = shards([9], make=lambda n: numbered_row(n) | {"word": b"a" * n, "list": [1] * n, "sparse": [n]})
    features = {"word": tf.io.FixedLenFeature([], tf.string), "list": tf.io.RaggedFeature(tf.int64)}
    return parsed_tfrecords(
        files, features | {"sparse": tf.io.VarLenFeature(tf.int64)}, label="y", batch_size=4, shuffle=False
    )


def compiled(model, loss="mse", optimizer=None, jit_compile=False, **keywords):
    optimizer = optimizer or keras.optimizers.SGD(0.01)
    model.compile(optimizer, loss, metrics=["mae"], weighted_metrics=["mse"], jit_compile=jit_compile, **keywords)
    return model


def reference(**keywords):
    """The model on one device that another is compared with. On TensorFlow, it saves the time of tracing."""
    return compiled(Regressor(), run_eagerly=keras.backend.backend() == "tensorflow", **keywords)


def reported(model, train, test, **keywords):
    history = model.fit(train, epochs=2, verbose=0, **keywords).history
    return [history["loss"], history["mae"], model.evaluate(test, verbose=0), model.predict(test, verbose=0)]


def outcome(model, train, test, **keywords):
    """What must not depend on the number of devices."""
    numbers = reported(model, train, test, **keywords)
    return [*model.get_weights(), *numbers]


def assert_same_outcome(found, expected, rtol=2e-5, atol=1e-6):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


class Recorder(keras.Model):
    """Notes the ids that each epoch of `fit` trains on."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        object.__setattr__(self, "epochs", [])

    def call(self, x, training=False):
        if training:
            tf.numpy_function(lambda seen: self.epochs[-1].extend(seen.tolist()), [x["id"]], [])
        return self.dense(x["x"])

    def record(self, dataset, callbacks=(), steps_per_execution=1, **keywords):
        self.compile("sgd", "mae", jit_compile=False, steps_per_execution=steps_per_execution)
        begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: self.epochs.append([]))
        self.fit(dataset, callbacks=[begin, *callbacks], verbose=0, **keywords)
        return self.epochs


def assert_trains(dataset, validation=None):
    """A small model that fits the dataset's shapes and types gets a finite loss, and its weights move."""
    inputs, y = dataset.keras_inputs(), dataset.element_spec[1]

    def vector(x):
        x = keras.ops.cast(x, "float32")
        if None in x.shape[1:]:
            x = keras.ops.mean(x, list(range(1, len(x.shape))))
        return keras.layers.Flatten()(x)

    hidden = keras.ops.concatenate([vector(x) for x in keras.tree.flatten(inputs)], 1)
    hidden = keras.layers.Dense(2)(hidden)
    if isinstance(y, dict):
        output = {"boxes": keras.layers.Dense(4)(hidden)[:, None], "labels": keras.layers.Dense(1)(hidden)}
        loss = dict.fromkeys(output, "mae")
    elif y.dtype.is_integer and y.shape.rank == 1:
        output = keras.layers.Dense(len(dataset.class_names or range(10)))(hidden)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        shape = [size or 1 for size in y.shape[1:]] or [1]
        output, loss = keras.layers.Reshape(shape)(keras.layers.Dense(math.prod(shape))(hidden)), "mae"
    model = keras.Model(inputs, output)
    model.compile("adam", loss)
    before = model.get_weights()
    history = model.fit(dataset, validation_data=validation, verbose=0, shuffle=False).history
    assert np.isfinite(list(history.values())).all() and any(map(np.any, map(np.subtract, before, model.get_weights())))
