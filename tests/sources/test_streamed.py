"""A streamed pass leaves an index, and its positions outlive that."""

import itertools
import warnings

import keras
import pytest

import keras_dsops.catalog.shards
from keras_dsops import Tuning, parsed_tfrecords
from keras_dsops.catalog import indexing
from keras_dsops.records import index_store
from keras_dsops.training.resume import Resume
from tests.support.datasets import id_batches, ids
from tests.support.models import Regressor, compiled
from tests.support.records import numbered_row, write, write_shards
from tests.support.resuming import Crash

SMALL = Tuning(memory_budget=20_000)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Too large to index at once, or to survey whole."""
    monkeypatch.setattr(indexing, "AUTO_INDEX_BYTES", 0)
    monkeypatch.setattr(keras_dsops.catalog.shards, "sample_bytes_for", lambda sizes: 500)
    return write_shards(tmp_path / "data", [300, 0, 141], ["", "GZIP"])


def opened(files, **keywords):
    return parsed_tfrecords(files, label="y", batch_size=20, seed=3, tuning=SMALL, **keywords)


def test_the_next_run_has_the_index_that_would_have_been_built(files):
    streamed = opened(files)
    next(iter(streamed))
    assert opened(files).num_records is None
    assert len(ids(streamed)) == 441 and opened(files).num_records == 441
    paths = sorted(map(str, files.iterdir()))
    for path, built in zip(paths, indexing.scan_files(paths, ""), strict=True):
        assert index_store.load(path, beside=False).to_bytes() == built.to_bytes()


def test_a_position_resumes_in_the_streamed_order_once_there_is_an_index(files):
    streamed = opened(files)
    position = streamed.get_position() | {"step": 5}
    first, second = id_batches(streamed), id_batches(streamed)
    indexed = opened(files)
    own_position, own_order = indexed.get_position(), id_batches(indexed)
    indexed.set_position(position)
    assert (len(indexed), id_batches(indexed), id_batches(indexed)) == (23, first[5:], second)
    assert indexed.get_position() == streamed.get_position()
    indexed.set_position(own_position)
    assert id_batches(indexed) == own_order != first
    with pytest.raises(ValueError, match="saved while the files were streamed, which `cache`"):
        opened(files, cache=True).set_position(position)


def test_features_that_the_sample_missed_are_named_as_the_obstacle(files):
    write(files / "late", [numbered_row(0)] * 50 + [numbered_row(0) | {"new": []}])
    with warnings.catch_warnings(action="ignore"):
        position = (streamed := opened(files)).get_position()
        ids(streamed)
        with pytest.raises(ValueError, match=r"other features than the sample did\. Pass `index=False`"):
            opened(files).set_position(position)


@pytest.mark.parametrize(("steps_per_epoch", "crash_at"), [(None, 23), (None, 30), (10, 27), (23, 30)])
def test_resume_carries_a_streamed_run_on(files, tmp_path, steps_per_epoch, crash_at):
    def run(directory, crash_at=None, **keywords):
        dataset, model, steps = opened(files, **keywords), compiled(Regressor(), "mae"), itertools.count(1)

        def crash(batch, logs):
            if next(steps) - 1 == crash_at:
                raise Crash

        callbacks = [
            Resume(tmp_path / directory, dataset, 1),
            keras.callbacks.LambdaCallback(on_train_batch_begin=crash),
        ]
        with warnings.catch_warnings(action="ignore"):
            model.fit(dataset, epochs=4, steps_per_epoch=steps_per_epoch, callbacks=callbacks, verbose=0)
        return [weight.tolist() for weight in model.get_weights()], dataset.num_records

    with pytest.raises(Crash):
        run("broken", crash_at)
    assert run("broken") == (run("unbroken", index=False)[0], 441)


def test_resume_refuses_epochs_that_only_the_streamed_run_could_fill(files, tmp_path):
    def fit(epochs):
        dataset = opened(files)
        callbacks = [Resume(tmp_path / "saved", dataset)]
        compiled(Regressor(), "mae").fit(dataset, epochs=epochs, steps_per_epoch=30, callbacks=callbacks, verbose=0)

    fit(1)
    with pytest.raises(ValueError, match=r"now have an index and 23 steps\. Pass `index=False`"):
        fit(2)
