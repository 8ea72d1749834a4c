"""An interrupted `fit` and its rerun, in one process, on any backend."""

import keras
import numpy as np
import pytest

from keras_dsops import parsed_tfrecords
from keras_dsops.callbacks import Resume


class Crash(Exception):
    pass


def train(
    files,
    directory,
    crash_at=None,
    *,
    data=None,
    wrap=lambda dataset: dataset,
    steps_per_execution=1,
    save_freq=1,
    first=(),
    seed=1,
    **fitting,
):
    keras.utils.set_random_seed(seed)
    dataset = parsed_tfrecords(files, **{"inputs": "x", "label": "y", "batch_size": 8} | (data or {}))
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"], steps_per_execution=steps_per_execution)
    calls = []

    def after_step(batch, logs):
        calls.append(batch)
        if len(calls) == crash_at:
            raise Crash

    callbacks = [
        *first,
        Resume(directory, dataset, save_freq),
        keras.callbacks.LambdaCallback(on_train_batch_end=after_step),
    ]
    history = model.fit(wrap(dataset), callbacks=callbacks, verbose=0, **{"epochs": 3} | fitting).history
    return model.get_weights(), history, calls


def assert_resumes_exactly(files, tmp_path, crashes, redone=0, **options):
    weights, history, calls = train(files, tmp_path / "whole", **options)
    for crash_at in crashes:
        with pytest.raises(Crash):
            train(files, tmp_path / "broken", crash_at, **options)
    # With another seed, everything that matters has to come from the checkpoint.
    found, later_history, later_calls = train(files, tmp_path / "broken", seed=2, **options)
    for ours, theirs in zip(found, weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert later_calls == calls[sum(crashes) - redone :]
    timings = {name: later_history[name] for name in later_history.keys() & {"input_wait"}}
    assert later_history == {name: values[-len(later_history["loss"]) :] for name, values in history.items()} | timings
