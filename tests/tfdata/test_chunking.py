import numpy as np
import pytest

from keras_dsops import Tuning, parsed_tfrecords
from tests.support.records import write_shards


@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_large_batches_are_sliced_from_larger_chunks(tmp_path, remainder):
    files = write_shards(tmp_path, [700, 333], make=lambda n: {"id": n, "v": [float(n)] * 1000, "y": 1.0})
    dataset = parsed_tfrecords(files, label="y", batch_size=100, remainder=remainder)
    batches = [x for x, *_ in dataset.as_numpy_iterator()]
    assert [len(x["id"]) for x in batches] == [100] * 10 + [33 if remainder == "keep" else 100]
    assert sorted(np.concatenate([x["id"] for x in batches])[:1033]) == list(range(1033))
    assert all((x["v"] == x["id"][:, None]).all() for x in batches)


@pytest.mark.parametrize("calls", [2, 64])
def test_chunks_in_flight_fit_the_budget_on_any_number_of_cores(tmp_path, calls):
    files = write_shards(tmp_path, [9], make=lambda n: {"v": [n] * 200})
    chunking = parsed_tfrecords(files, tuning=Tuning(num_parallel_calls=calls))._pipeline.chunking
    assert chunking.batches > 1
    assert 2 * calls * chunking.batches * chunking.batch_bytes <= Tuning().memory_budget / 4
