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


@pytest.mark.parametrize("budget", [2**24, 2**28])
def test_the_chunks_of_two_cores_fit_the_budget_and_more_cores_do_not_shrink_them(tmp_path, budget):
    files = write_shards(tmp_path, [9], make=lambda n: {"v": [n] * 200})
    two, many = (
        parsed_tfrecords(files, tuning=Tuning(num_parallel_calls=calls, memory_budget=budget))._pipeline.chunking
        for calls in (2, 64)
    )
    assert two.batches > 1 and many == two
    assert 2 * 2 * two.batches * two.batch_bytes <= budget / 4
