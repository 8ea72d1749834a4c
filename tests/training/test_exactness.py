"""`Resume` gives the weights and logs of an uninterrupted run, bit for bit, or warns when `fit` starts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import parsed_tfrecords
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


@pytest.mark.parametrize("place", [0, 1])
def test_a_csv_log_keeps_its_earlier_epochs_only_when_resuming(files, tmp_path, place):
    (log := tmp_path / "log.csv").write_text("of another run\n")
    for epochs in (2, 3):
        train, model = parsed_tfrecords(files, inputs="x", label="y"), keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mae")
        callbacks = [logger := keras.callbacks.CSVLogger(log)]
        callbacks.insert(place, Resume(tmp_path / "saved", train))
        model.fit(train, epochs=epochs, callbacks=callbacks, verbose=0)
    assert [line.split(",")[0] for line in log.read_text().split()] == ["epoch", "0", "1", "2"] and not logger.append


def test_a_rival_callback_is_refused(files, tmp_path):
    with pytest.raises(ValueError, match="Remove it: `Resume` does its job"):
        Job(files, tmp_path, lambda _: [keras.callbacks.BackupAndRestore(tmp_path / "backup")]).run("saved")


def test_validating_on_the_training_dataset_while_it_is_prefetched(files, tmp_path):
    options = VALIDATIONS["the training dataset"] | {"wrap": lambda train: train.repeat().prefetch(2)}
    Job(files, tmp_path, **options, steps_per_epoch=4).assert_exact()
