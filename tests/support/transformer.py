"""Checks of the packed transformer that hold on every backend."""

import re

import keras
import numpy as np
import pytest

from examples.packed_transformer import ROLES, build_model
from keras_dsops import Pack, Padded, parsed_tfrecords
from tests.support.records import shards


def assert_learnt(output):
    loss, by_frequency = map(float, re.findall(r"validation loss: ([\d.]+); by frequency alone: ([\d.]+)", output)[0])
    assert loss < 0.85 * by_frequency


def assert_packed_loss_equals_padded():
    random = np.random.default_rng(0)
    files = shards([25, 15], make=lambda n: {"tokens": random.integers(0, 256, n * 7 % 30).tolist()})
    packed = parsed_tfrecords(files, batching=Pack("tokens", 32), batch_size=64, **ROLES)
    padded = parsed_tfrecords(files, {"tokens": Padded(32)}, batch_size=64, **ROLES)
    keras.utils.set_random_seed(0)
    model = build_model(packed.keras_inputs(), width=16, blocks=2)
    [(x, y, weight)] = packed.as_numpy_iterator()
    assert len(y) < 20 and x["segments"].max() > 2
    expected = model.evaluate(padded, verbose=0)
    assert model.evaluate(packed, verbose=0) == pytest.approx(expected, rel=1e-5)
    unconfined = x | {"segments": np.minimum(x["segments"], 1)}
    model.reset_metrics()
    assert model.test_on_batch(unconfined, y, weight)[0] != pytest.approx(expected[0], rel=1e-4)
