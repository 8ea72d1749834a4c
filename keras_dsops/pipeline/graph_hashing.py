"""`plan.hashing` in TensorFlow's ops."""

import numpy as np
import tensorflow as tf

from keras_dsops.plan import hashing


def random_bits(key: tf.Tensor, counters: tf.Tensor) -> tf.Tensor:
    """The bits of `hashing.random_bits`, as int64."""

    def word(value: int) -> tf.Tensor:
        return tf.constant(np.uint64(value))

    words = tf.bitcast(counters, tf.uint64) * word(hashing.STEP) + tf.bitcast(key, tf.uint64)
    for shift, factor in hashing.ROUNDS:
        words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, word(shift))) * word(factor)
    return tf.bitcast(words, tf.int64)
