"""One table of invariants, run against every way of reading."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops import parsed_tfrecords
from tests.support.datasets import id_batches, ids
from tests.support.models import Recorder
from tests.support.modes import MODES, every_mode, open_in
from tests.support.quick import examples
from tests.support.records import numbered_row, write_shards


@every_mode
@settings(max_examples=examples(6 if MODES == ["service"] else 25))
@given(
    sizes=st.lists(st.integers(0, 90), min_size=1, max_size=5).filter(sum),
    compressions=st.lists(st.sampled_from(["", "GZIP", "ZLIB"]), min_size=1, max_size=3),
    batch_size=st.integers(1, 50),
    budget=st.sampled_from([8_000, 30_000, 2**28]),
    shuffle=st.booleans(),
)
def test_each_record_once_with_its_values(tmp_path_factory, mode, sizes, compressions, batch_size, budget, shuffle):
    files = write_shards(tmp_path_factory.mktemp("data"), sizes, compressions)
    dataset = open_in(mode, files, batch_size=batch_size, shuffle=shuffle, seed=1, tuning={"memory_budget": budget})
    for _ in range(2):
        batches = list(dataset.as_numpy_iterator())
        found = np.concatenate([batch["id"] for batch in batches]).tolist()
        assert (sorted(found) if shuffle else found) == list(range(sum(sizes)))
        assert np.concatenate([batch["x"] for batch in batches]).tolist() == [numbered_row(n)["x"] for n in found]
        assert all(len(batch["id"]) == batch_size for batch in batches[:-1])
    if mode != "streamed":
        assert (len(dataset), dataset.cardinality(), dataset.num_records) == (len(batches), len(batches), sum(sizes))


@every_mode
def test_order_follows_seed_and_epoch_alone(tmp_path, mode):
    files = write_shards(tmp_path, [300, 0, 500, 41], ["", "GZIP"])

    def epochs(seed, **threads):
        dataset = open_in(mode, files, seed=seed, tuning={"memory_budget": 60_000, **threads})
        iter(dataset)  # Keras opens iterators that it never reads.
        # A service delivers the same batches, in any order.
        return [(sorted if mode == "service" else list)(id_batches(dataset)) for _ in range(2)]

    first, second = epochs(0, cycle_length=1, num_parallel_calls=1)
    assert first != second
    assert epochs(0, cycle_length=7, num_parallel_calls=5, intra_op_parallelism=2) == [first, second]
    assert not any(epoch in (first, second) for epoch in epochs(1))


@every_mode
def test_remainders(tmp_path, mode):
    files = write_shards(tmp_path, [50, 27])
    options = {"inputs": "id", "label": "y", "batch_size": 10, "tuning": {"memory_budget": 12_000}}
    dropped = open_in(mode, files, remainder="drop", **options)
    assert dropped.element_spec[0].shape == [10]
    assert len(ids(dropped)) == len(set(ids(dropped))) == 70
    padded = open_in(mode, files, remainder="pad", **options)
    assert [spec.shape for spec in padded.element_spec] == [[10]] * 3
    x, _, weight = map(np.concatenate, zip(*padded.as_numpy_iterator(), strict=True))
    assert weight.tolist() == [1] * 77 + [0] * 3 and sorted(x[:77]) == list(range(77))


@every_mode
def test_validation_split(tmp_path, mode):
    files = write_shards(tmp_path, [200, 100, 100], ["", "GZIP"])
    training, validation = open_in(mode, files, validation_split=0.2, subset="both", seed=1)
    held_out = ids(validation)
    assert sorted(ids(training) + held_out) == list(range(400))
    assert np.abs(np.bincount(np.array(held_out) // 100) - 20).max() <= 1
    assert sorted(ids(parsed_tfrecords(files, validation_split=0.2, subset="validation", seed=2))) == held_out


@every_mode
@pytest.mark.parametrize("keywords", [{}, {"class_weight": {0: 1, 1: 2}}, {"steps_per_execution": 3}])
def test_fit_sees_each_record_once_an_epoch(tmp_path, mode, keywords):
    dataset = open_in(mode, write_shards(tmp_path, [60, 41]), label="y", batch_size=16)
    epochs = Recorder().record(dataset, epochs=3, **keywords)
    assert [sorted(epoch) for epoch in epochs] == [list(range(101))] * 3
    assert len(set(map(tuple, epochs))) == 3
