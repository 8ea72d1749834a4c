import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf

from tests.support import write_shards


def use_logical_cpus(count):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    return [f"CPU:{number}" for number in range(count)]


def shards(sizes, compressions=("",), **keywords):
    return write_shards(pathlib.Path(tempfile.mkdtemp()), sizes, compressions, **keywords)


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


def compiled(model, loss="mse", **keywords):
    model.compile(
        keras.optimizers.SGD(0.01), loss, metrics=["mae"], weighted_metrics=["mse"], jit_compile=False, **keywords
    )
    return model


def outcome(model, train, test, **keywords):
    """What must not depend on the number of devices."""
    history = model.fit(train, epochs=2, verbose=0, **keywords).history
    scores = model.evaluate(test, verbose=0)
    return [*model.get_weights(), history["loss"], history["mae"], scores, model.predict(test, verbose=0)]


def assert_same_outcome(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6)
