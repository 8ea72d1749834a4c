"""A plain JAX loop, which imports neither TensorFlow nor Keras."""

import tempfile

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import keras_dsops


def loss_and_correct(weights, x, y):
    logits = x @ weights
    return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean(), (logits.argmax(1) == y).sum()


@jax.jit
def step(weights, x, y):
    gradient, correct = jax.grad(loss_and_correct, has_aux=True)(weights, x, y)
    return weights - gradient, correct


with tempfile.TemporaryDirectory() as directory:
    digits = load_digits()
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train = keras_dsops.parsed_tfrecords(directory, inputs="pixels", label="digit", batch_size=128, format="numpy")
    weights = jnp.zeros((64, 10))
    for epoch in range(10):
        total = 0
        for x, y in train.to(jax.devices()[0]):
            weights, correct = step(weights, x, y)
            total += correct
        print(f"epoch {epoch + 1}, {len(train)} steps, accuracy: {total / train.num_records:.3f}")
