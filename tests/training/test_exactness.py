"""`Resume` gives the weights and logs of an uninterrupted run, bit for bit, or warns when `fit` starts."""

import functools
import itertools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Tuning, distribute, parsed_tfrecords
from keras_dsops.callbacks import Resume
from tests.support.records import write_shards
from tests.support.resuming import CALLBACKS, VALIDATIONS, WATCHING, Crash, Job

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out", "error:`Resume`", "error:.*holds no state")


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", [30, 13])


@pytest.mark.parametrize("name", CALLBACKS)
def test_beside_callbacks(files, tmp_path, name):
    job = Job(files, tmp_path, CALLBACKS[name])
    whole = job.assert_exact(places=("first", "last"))
    finished = job.run("first", seed=4)
    assert finished.logs == [] and finished.weights == whole.weights


@pytest.mark.parametrize("name", VALIDATIONS)
def test_with_validation(files, tmp_path, name):
    # Without `Resume`, prefetching decides how many epochs of a repeated dataset a validation uses up.
    Job(files, tmp_path, **VALIDATIONS[name]).assert_exact(reference="first" if "prefetched" in name else None)


@pytest.mark.parametrize(
    ("peek", "options"),
    [
        (lambda train: next(iter(train)), {"wrap": lambda train: train.repeat().prefetch(2), "steps_per_epoch": 2}),
        (lambda train: list(train.take(1)), {}),
        (lambda train: list(train.take(1)), {"wrap": lambda train: train.repeat(), "steps_per_epoch": 2}),
    ],
)
def test_beside_a_callback_that_peeks(files, tmp_path, peek, options):
    events = ("on_train_begin", "on_epoch_begin", "on_train_batch_begin", "on_train_batch_end", "on_epoch_end")
    peeker = keras.callbacks.LambdaCallback(**dict.fromkeys(events, lambda *_, **__: peek(job.train)))
    job = Job(files, tmp_path, lambda directory: [peeker], epochs=4, **options)
    assert job.assert_exact(reference="first") == Job(files, tmp_path, epochs=4, **options).run("plain", place=None)


def test_a_run_that_stopped_early_trains_on_only_with_more_patience(files, tmp_path):
    def epochs_run(patience, epochs):
        job = Job(
            files, tmp_path, lambda _: [keras.callbacks.EarlyStopping(**WATCHING, patience=patience)], epochs=epochs
        )
        return [epoch for epoch, _ in job.run("saved").logs]

    assert epochs_run(patience=1, epochs=5) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="raise its `patience`"):
        assert epochs_run(patience=1, epochs=6) == []
    assert epochs_run(patience=2, epochs=6) == [4]


def test_an_error_among_the_callbacks_saves_nothing_half_done(files, tmp_path):
    crashes = [1]

    def crash_once(epoch, logs):
        if epoch in crashes:
            crashes.clear()
            raise Crash

    crasher = keras.callbacks.LambdaCallback(on_epoch_end=crash_once)
    job = Job(files, tmp_path, lambda directory: [crasher, *CALLBACKS["all together"](directory)])
    with pytest.raises(Crash):
        job.run("broken")
    resumed, whole = job.run("broken", seed=2), job.run("whole")
    assert resumed.logs == whole.logs[1:] and resumed.weights == whole.weights


def stock():
    return tf.data.Dataset.from_tensor_slices((np.ones((8, 1, 2)), np.ones((8, 1))))


def in_python(stateful):
    return lambda x: tf.ensure_shape(tf.numpy_function(np.negative, [x], x.dtype, stateful=stateful), x.shape)


def add_noise(x, *rest):
    x += tf.random.normal(tf.shape(x))
    return (x, *rest) if rest else x


def on_one_device(dataset):
    return distribute(dataset, tf.distribute.get_strategy())


PART = {"validation_steps": 1}
# Each row makes the arguments of `fit`. `read` opens the files, and what it first gives is the dataset of `Resume`.
CAVEATS = [
    ("training data has a `transform` or `augment` with state", lambda read: {"x": read(transform=add_noise)}),
    (
        "with state that is not saved",
        lambda read: {"x": read(transform=functools.partial(keras.layers.Dropout(0.1), training=True))},
    ),
    ("stateful=False", lambda read: {"x": read(transform=in_python(stateful=True))}),
    (None, lambda read: {"x": read(transform=in_python(stateful=False))}),
    (None, lambda read: {"x": read(transform=keras.layers.Normalization(mean=1.0, variance=2.0))}),
    ("training data has a random or stateful `map`", lambda read: {"x": read().map(add_noise)}),
    ("stateful `map`", lambda read: {"x": on_one_device(read()).map(add_noise).prefetch(1)}),
    (None, lambda read: {"x": on_one_device(read()), "class_weight": {0: 1, 1: 2}}),
    ("validation data has a `transform`", lambda read: {"x": read(), "validation_data": read(transform=add_noise)}),
    ("`tf.data` shuffles", lambda read: {"x": read(), "validation_data": stock().shuffle(8), **PART}),
    ("`tf.data` shuffles", lambda read: {"x": read(), "validation_data": stock().shuffle(8, 1).take(2)}),
    (None, lambda read: {"x": read(), "validation_data": stock().take(2).shuffle(8)}),
    (None, lambda read: {"x": read(), "validation_data": stock().shuffle(8, 1, False), **PART}),
    (
        "part of a generator",
        lambda read: {"x": read(), "validation_data": (b for b in itertools.cycle(stock())), **PART},
    ),
    ("no fixed order", lambda read: {"x": read(), "validation_data": read(tuning=Tuning(deterministic=False)), **PART}),
    ("a second time", lambda read: {"x": (train := read()).repeat().prefetch(1), "validation_data": train}),
    ("append=True", lambda read: {"x": read(), "callbacks": [keras.callbacks.CSVLogger("log.csv")]}),
    ("BackupAndRestore", lambda read: {"x": read(), "callbacks": [keras.callbacks.BackupAndRestore("backup")]}),
    (
        None,
        lambda read: {
            "x": read(),
            "callbacks": [keras.callbacks.CSVLogger("log.csv", append=True), keras.callbacks.TerminateOnNaN()],
        },
    ),
]


@pytest.mark.parametrize(("message", "make"), CAVEATS)
def test_what_cannot_be_exact_warns_at_the_start(files, tmp_path, monkeypatch, message, make):
    monkeypatch.chdir(tmp_path)
    opened = []

    def read(**options):
        opened.append(parsed_tfrecords(files, inputs="x", label="y", **options))
        return opened[-1]

    arguments = make(read)
    callbacks = [Resume("saved", opened[0]), *arguments.pop("callbacks", [])]
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(**arguments, callbacks=callbacks, epochs=0, verbose=0)
    said = [str(warning.message) for warning in caught if "`Resume`" in str(warning.message)]
    assert [message in text for text in said] == [True] if message else said == []
