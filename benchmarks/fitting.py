"""Times `fit` on a loader, in a process that has the backend of KERAS_BACKEND and no TensorFlow."""

import itertools
import json
import statistics
import sys
import time

import keras

import keras_dsops

files, inputs, rounds, units, epochs = json.loads(sys.argv[1])
options = {"inputs": inputs, "label": "label", "batch_size": 1024, "remainder": "drop", "format": "numpy"}
uncached, cached = (keras_dsops.parsed_tfrecords(files, cache=cache, **options) for cache in (False, True))
batch, steps = next(iter(uncached)), len(uncached)
model = keras.Sequential([*(keras.layers.Dense(count, "relu") for count in units), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")


def seconds_of(data, **keywords):
    began = time.perf_counter()
    model.fit(data, epochs=epochs, shuffle=False, verbose=0, **keywords)
    return time.perf_counter() - began


def one_round():
    constant = seconds_of((batch for _ in itertools.count()), steps_per_epoch=steps)
    return {"constant": constant, "uncached": seconds_of(uncached), "cached": seconds_of(cached)}


_, *results = (one_round() for _ in range(rounds + 1))  # The first compiles the model.
seconds = {name: statistics.median(each[name] for each in results) for name in results[0]}
assert "tensorflow" not in sys.modules
print(json.dumps(seconds | {"a step": seconds["constant"] / steps / epochs}))
