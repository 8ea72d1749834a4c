"""A custom training loop, fed by `ops.MultiDeviceIterator`, on two logical CPUs."""

import tempfile

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_dsops

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
PER_REPLICA = 64

with strategy.scope():
    model = keras.Sequential([keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_variables)


def step(x, y):
    with tf.GradientTape() as tape:
        predicted = model(x, training=True)
        losses = keras.losses.sparse_categorical_crossentropy(y, predicted)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=PER_REPLICA * strategy.num_replicas_in_sync)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return tf.math.count_nonzero(tf.argmax(predicted, 1) == y)


@tf.function
def train_step(batch):
    return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)


with tempfile.TemporaryDirectory() as directory:
    digits = load_digits()
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train = keras_dsops.parsed_tfrecords(directory, inputs="pixels", label="digit", batch_size=PER_REPLICA)
    iterator = keras_dsops.ops.MultiDeviceIterator(train, strategy)
    for epoch in range(5):
        correct = sum(int(train_step(batch)) for batch in iterator)
        print(f"epoch {epoch + 1}, accuracy: {correct / train.num_records:.3f}")
        iterator.initialize()
