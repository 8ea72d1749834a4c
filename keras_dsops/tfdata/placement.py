"""Keeps the pipeline on the host, and on JAX and torch, TensorFlow off the GPUs."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from keras_dsops.ops.multi_device import HOST


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """TensorFlow's first op, wherever it is placed, opens every GPU that TensorFlow can see.

    So they are hidden from it, unless the user has chosen some, or TensorFlow has started already.
    """
    gpus = tf.config.list_physical_devices("GPU") if keras.backend.backend() != "tensorflow" else []
    if gpus and tf.config.get_visible_devices("GPU") == gpus:
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    with tf.device(HOST):
        yield
