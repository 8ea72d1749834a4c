"""Keeps the pipeline on the host and in its own process, and on JAX and torch, TensorFlow off the GPUs."""

import contextlib
import functools
import os
from collections.abc import Iterator

import keras
import tensorflow as tf

from keras_dsops.ops.multi_device import HOST


@functools.cache
def _first_process() -> int:
    return os.getpid()


def refuse_fork() -> None:
    """A forked child has none of TensorFlow's threads, and would wait for them for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            'This process was forked after `format="tf"` had been used, and TensorFlow hangs in such a child. Read the '
            'data in the parent, start processes with "spawn", or pass `format="numpy"`.'
        )


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """TensorFlow's first op, wherever it is placed, opens every GPU that TensorFlow can see.

    So they are hidden from it, unless the user has chosen some, or TensorFlow has started already.
    """
    refuse_fork()
    gpus = tf.config.list_physical_devices("GPU") if keras.backend.backend() != "tensorflow" else []
    if gpus and tf.config.get_visible_devices("GPU") == gpus:
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    with tf.device(HOST):
        yield
