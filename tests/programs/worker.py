"""One of two workers: `python -m tests.programs.worker DIRECTORY`, with TF_CONFIG set."""

import json
import pathlib
import sys

import keras
import pytest
import tensorflow as tf

from keras_dsops import distribute, parsed_tfrecords, prepare_model
from tests.programs.common import Regressor, Seen, assert_same_outcome, compiled, outcome

strategy = tf.distribute.MultiWorkerMirroredStrategy()
directory, number = pathlib.Path(sys.argv[1]), strategy.cluster_resolver.task_id
keras.utils.set_random_seed(number)
report = {}


def model(note=None):
    with strategy.scope():
        return prepare_model(compiled(Regressor(note)))


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


for name, options in [("one", {}), ("uneven", {"batch_size": 14}), ("compressed", {"remainder": "pad"})]:

    def data(name=name, options=options):
        keywords = {"label": "y", "batch_size": 20} | options
        return [parsed_tfrecords(directory / name, seed=0, shuffle=shuffle, **keywords) for shuffle in (True, False)]

    expected = outcome(compiled(Regressor()), *data())
    found = outcome(model(), *(distribute(dataset, strategy) for dataset in data()))
    # The copies that pad a batch may be of other rows than on one device.
    assert_same_outcome(*([*o[:3], o[-1][:101]] if "remainder" in options else o for o in (found, expected)))

    seen, unseeded = Seen(), parsed_tfrecords(directory / name, label="y", batch_size=16)
    train, fitted, report[name] = distribute(unseeded, strategy), model(seen.note), []
    for _ in range(2):
        if number == 0:
            next(iter(unseeded))  # A peek on one worker must not put it out of step.
        fitted.fit(train, verbose=0)
        report[name].append(seen.take())

large = distribute(parsed_tfrecords(directory / "large", inputs="id", batch_size=64), strategy)
list(large.take(1))
before = bytes_read()
report["large"] = sum(len(batch) for batch in large)
report["bytes"] = bytes_read() - before

one = parsed_tfrecords(directory / "one", label="y")
for refused, message in [
    (
        lambda: distribute(parsed_tfrecords(directory / ["one", "uneven"][number]), strategy),
        "disagree: files on one is 1 and on another 3",
    ),
    (
        lambda: distribute(parsed_tfrecords(directory / "one", seed=number), strategy),
        "seed on one is 0 and on another 1",
    ),
    (lambda: distribute(parsed_tfrecords(directory / "one", index=False), strategy), "index=True"),
    (lambda: distribute(one.take(2), strategy), "Only what `parsed_tfrecords` returns"),
    (lambda: model().fit(one), r"keras_dsops\.distribute"),
    (lambda: list(strategy.experimental_distribute_dataset(one.take(9))), "use_keras_dsops_distribute"),
]:
    with pytest.raises((ValueError, tf.errors.OpError), match=message):
        refused()

# The stock fault that `prepare_model` works around. When this stops failing, Keras has mended it.
with strategy.scope():
    stock = compiled(Regressor())
with pytest.raises((ValueError, TypeError)):
    stock.fit({"x": tf.ones([8, 2])}, tf.ones([8]), batch_size=4, verbose=0)

print(json.dumps(report))
