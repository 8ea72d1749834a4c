"""A dataset's memory goes with its last user, and not at some later full collection."""

import gc
import tracemalloc

import keras
import pytest

from keras_dsops import DataError, Tuning, parsed_tfrecords
from tests.support.datasets import ids
from tests.support.records import write_shards

MODES = {
    "indexed": {},
    "streamed": {"index": False},
    "cached": {"cache": True},
    "transformed": {"cache": True, "transform": lambda x: x},
}
DATA_BYTES = 4_000_000


@pytest.fixture
def numpy_bytes():
    """What NumPy and Python hold in blocks of 500 kB or more, with the cycle collector off."""
    gc.disable()
    tracemalloc.start()
    yield lambda: sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= 500_000)
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("use", ["epoch", "peek", "fit"])
@pytest.mark.parametrize("mode", MODES)
def test_a_dropped_dataset_returns_its_memory(tmp_path, mode, use, request):
    files = write_shards(tmp_path, [1000], make=lambda n: {"v": [float(n)] * (DATA_BYTES // 4000), "y": 1.0})
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    numpy_bytes = request.getfixturevalue("numpy_bytes")
    dataset = parsed_tfrecords(files, inputs="v", label="y", batch_size=50, **MODES[mode])
    if use == "fit":
        model.fit(dataset, validation_data=dataset.prefetch(1), verbose=0)
    else:
        list(dataset) if use == "epoch" else next(iter(dataset))
    assert numpy_bytes() >= DATA_BYTES or mode == "streamed"  # There the buffers go with each pass.
    del dataset
    assert numpy_bytes() < DATA_BYTES / 4


def test_so_does_one_that_has_failed(tmp_path, numpy_bytes):
    files = write_shards(tmp_path, [1000], make=lambda n: {"v": [float(n)] * (DATA_BYTES // 4000)})
    dataset, [path] = parsed_tfrecords(files), files.iterdir()
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(DataError):
        list(dataset)
    del dataset
    assert numpy_bytes() < DATA_BYTES / 4


@pytest.mark.parametrize("mode", MODES)
def test_an_iterator_outlives_its_dataset(tmp_path, mode):
    tuning = Tuning(memory_budget=20_000)
    iterator = iter(parsed_tfrecords(write_shards(tmp_path, [500]), tuning=tuning, **MODES[mode]).enumerate())
    gc.collect()
    assert sorted(ids(batch for _, batch in iterator)) == list(range(500))
