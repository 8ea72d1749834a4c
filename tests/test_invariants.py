"""One table of invariants, run against every way of reading."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops import Tuning, parsed_tfrecords
from keras_dsops.pipeline.dataset import parts_of
from tests.support import id_batches, ids, numbered_row, run_python, write_shards
from tests.test_ops import graph_nodes

MODES = {"fast": {}, "portable": {"reader": "portable"}, "streamed": {"index": False}}
every_mode = pytest.mark.parametrize("mode", MODES)


def open_in(mode, files, *, tuning=None, **keywords):
    options = dict(MODES[mode])
    tuning = Tuning(reader=options.pop("reader", "fast"), **(tuning or {}))
    return parsed_tfrecords(files, tuning=tuning, **options, **keywords)


@every_mode
@settings(max_examples=25)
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
        return [ids(dataset), ids(dataset)]

    first, second = epochs(0, cycle_length=1, num_parallel_calls=1)
    assert first != second
    assert epochs(0, cycle_length=7, num_parallel_calls=5, intra_op_parallelism=2) == [first, second]
    assert not {tuple(first), tuple(second)} & set(map(tuple, epochs(1)))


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


@pytest.mark.parametrize("mode", ["fast", "streamed"])
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_one_class_files_are_well_mixed_at_ten_times_the_budget(tmp_path, mode, compression):
    files = write_shards(
        tmp_path, [3000] * 10, [compression], lambda number: {"class": number // 3000, "pad": b"x" * 50}
    )
    dataset = open_in(mode, files, inputs="class", seed=0, tuning={"memory_budget": 30_000 * 98 // 10})
    assert np.mean([len(set(batch)) for batch in id_batches(dataset)]) >= 9


@pytest.mark.parametrize("budget", [40_000, 2**28])
def test_both_readers_give_the_same_batches(tmp_path, budget):
    files = write_shards(
        tmp_path, [700, 3, 450], ["", "ZLIB", "GZIP"], lambda n: {"id": n, "pad": b"x" * (n % 3 * 1500)}
    )
    fast, portable = (
        open_in(mode, files, seed=3, tuning={"memory_budget": budget * 20}) for mode in ("fast", "portable")
    )
    assert id_batches(fast) == id_batches(portable)


@every_mode
def test_runs_on_the_raw_ops(tmp_path, mode):
    files = write_shards(tmp_path, [5])
    assert "MaxIntraOpParallelismDataset" not in graph_nodes(open_in(mode, files))
    found = graph_nodes(open_in(mode, files, tuning={"intra_op_parallelism": 1}))
    assert {"ParseExampleDatasetV2", "LegacyParallelInterleaveDatasetV2", "MaxIntraOpParallelismDataset"} <= set(found)


def test_seed_follows_keras(tmp_path):
    files = write_shards(tmp_path, [100])

    def order(seed):
        keras.utils.set_random_seed(seed)
        return ids(parsed_tfrecords(files))

    assert order(1) == order(1) != order(2)


def test_is_an_ordinary_dataset(tmp_path):
    dataset = parsed_tfrecords(write_shards(tmp_path, [25]), inputs="id", batch_size=10)
    twice = ids(dataset.map(lambda x: x + 1).repeat(2).prefetch(2))
    assert sorted(twice[:25]) == sorted(twice[25:]) == list(range(1, 26)) and twice[:25] != twice[25:]
    assert len(dataset.take(2).map(tf.square)) == 2
    assert tf.function(lambda: dataset.reduce(np.int64(0), lambda total, x: total + tf.reduce_sum(x)))() == 300
    iterator, size = iter(dataset), tf.function(lambda iterator: tf.size(next(iterator)))
    assert [size(iterator), tf.size(iterator.get_next_as_optional().get_value()), size(iterator)] == [10, 10, 5]
    assert not iterator.get_next_as_optional().has_value()


class Recorder(keras.Model):
    """Notes the ids that each epoch of `fit` trains on."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        object.__setattr__(self, "epochs", [])

    def call(self, x, training=False):
        if training:
            tf.numpy_function(lambda seen: self.epochs[-1].extend(seen.tolist()), [x["id"]], [])
        return self.dense(x["x"])

    def record(self, dataset, callbacks=(), steps_per_execution=1, **keywords):
        self.compile("sgd", "mae", jit_compile=False, steps_per_execution=steps_per_execution)
        begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: self.epochs.append([]))
        self.fit(dataset, callbacks=[begin, *callbacks], verbose=0, **keywords)
        return self.epochs


@every_mode
@pytest.mark.parametrize("keywords", [{}, {"class_weight": {0: 1, 1: 2}}, {"steps_per_execution": 3}])
def test_fit_sees_each_record_once_an_epoch(tmp_path, mode, keywords):
    dataset = open_in(mode, write_shards(tmp_path, [60, 41]), label="y", batch_size=16)
    epochs = Recorder().record(dataset, epochs=3, **keywords)
    assert [sorted(epoch) for epoch in epochs] == [list(range(101))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_steps_per_epoch(tmp_path):
    dataset = parsed_tfrecords(write_shards(tmp_path, [60]), label="y", batch_size=10)
    a, b, c, d = Recorder().record(dataset, epochs=4, steps_per_epoch=3)
    assert sorted(a + b) == sorted(c + d) == list(range(60))


def test_a_process_ends_cleanly_with_iterators_under_way(tmp_path):
    script = """
import sys, keras_dsops
dataset = keras_dsops.parsed_tfrecords(sys.argv[1], tuning=keras_dsops.Tuning(memory_budget=400_000))
for _ in range(20):
    next(iter(dataset))
kept = [iter(dataset.repeat().prefetch(10_000)), iter(dataset)]
print(len([next(iterator) for iterator in kept]))
"""
    assert run_python("-c", script, write_shards(tmp_path, [5000] * 2)) == "2\n"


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
    recipe, _ = parts_of(parsed_tfrecords(files, tuning=Tuning(num_parallel_calls=calls)))
    assert recipe.batches_per_chunk > 1
    assert 2 * calls * recipe.batches_per_chunk * recipe.batch_bytes <= Tuning().memory_budget / 4
