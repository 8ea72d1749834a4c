"""One table of invariants, run against every way of reading."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops import Bucket, Pack, RecordDataset, Skip, mix, parsed_tfrecords
from keras_dsops.loader.cursor import Cursor
from keras_dsops.plan.window import Share
from tests.support import choices, sequences
from tests.support.datasets import id_batches, ids
from tests.support.models import Recorder
from tests.support.modes import MODES, every_mode, every_seeking_mode, open_in
from tests.support.quick import examples
from tests.support.records import flipped, numbered_row, write_shards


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


DAMAGED, MISFIT = 0, 63
SOUND = [id for id in range(120) if id not in (DAMAGED, MISFIT)]
CHOICES = {
    "where": {"where": choices.where},
    "sample": {"sample": choices.sample},
    "balanced": {"sample": "balanced"},
    "groups": {"validation_split": choices.BY_USER, "subset": "training"},
    "mix": {},
}


@pytest.fixture(scope="module")
def faulty_clicks(tmp_path_factory):
    def click(number):
        return choices.click(number) | ({"x": [1.0]} if number == MISFIT else {})

    first = min((files := write_shards(tmp_path_factory.mktemp("data"), [50, 40, 30], ["", "GZIP"], click)).iterdir())
    first.write_bytes(flipped(first.read_bytes(), 20))
    return files


def assert_chosen(choice, epochs):
    rows = [list(itertools.chain(*epoch)) for epoch in epochs]
    if choice == "mix":
        sides = [{id for id in SOUND if choices.is_wanted(id) == side} for side in (True, False)]
        return choices.assert_mixed(itertools.chain(*epochs), sides, [0.7, 0.3])
    users = {choices.click(id)["user"] for id in rows[0]}
    rates = {
        "where": {id: 1 for id in SOUND if choices.is_wanted(id)},
        "sample": {id: choices.rate_of(id) for id in SOUND},
        "balanced": choices.balanced_rates({id: choices.click(id)["y"] for id in SOUND}),
        "groups": {id: 1 for id in SOUND if choices.click(id)["user"] in users},
    }[choice]
    assert choice != "groups" or len(rates) < 0.9 * len(SOUND)
    return choices.assert_at_rates(rows, rates)


@every_seeking_mode
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_chosen_records_with_skip_from_any_step_and_among_workers(faulty_clicks, mode, choice):
    def opened(**keywords):
        features = {"id": tf.io.FixedLenFeature([], tf.int64), "x": tf.io.FixedLenFeature([2], tf.float32)}
        options = {"label": "y", "batch_size": 24, "seed": 1, "on_error": Skip(2), "tuning": {"memory_budget": 24_000}}
        return open_in(mode, faulty_clicks, features=features, **options | keywords)

    if choice == "mix":
        dataset = mix([opened(where=choices.where), opened(where=lambda f: ~choices.where(f))], [0.7, 0.3], steps=4)
    else:
        dataset = opened(**CHOICES[choice])
    batches = [[x for x, _ in dataset.as_numpy_iterator()] for _ in range(2)]
    assert all(x["x"].tolist() == [choices.click(id)["x"] for id in x["id"]] for epoch in batches for x in epoch)
    assert_chosen(choice, epochs := [[x["id"].tolist() for x in epoch] for epoch in batches])
    assert len(dataset) == len(epochs[0]) == len(epochs[1])

    if mode == "service" and choice != "mix":  # Its shuffled batches overtake each other, so it cannot resume.
        dataset = opened(**CHOICES[choice], shuffle=False, training=True)
        assert_chosen(choice, epochs := [id_batches(dataset) for _ in range(2)])
    position = dataset.get_position(steps=0) | {"epoch": 1}
    for step in range(len(dataset) + 1):
        dataset.set_position(position | {"step": step})
        assert id_batches(dataset) == epochs[1][step:]
    for share in (Share(0, 1, 2), Share(1, 2, 2)):
        own = RecordDataset(
            dataset._pipeline.like(dataset._description.for_share(share)), cursor := Cursor(position["seed"], True)
        )
        cursor.seek(1)
        for mine, batch in zip(id_batches(own), epochs[1], strict=True):
            assert mine == [batch[row] for row in share.rows(len(batch))] or len(batch) == 1


BATCHINGS = {
    "padded": None,
    "bucket": Bucket("tokens", widths=3),
    "pack": Pack("tokens", 40),
    "split": Pack("tokens", 25, split=True),
    "long records": Pack("tokens", 6, split=True),
}


@every_mode
@settings(max_examples=examples(5 if MODES == ["service"] else 10))
@given(
    shards=st.lists(st.lists(st.integers(0, 40), max_size=60), min_size=1, max_size=4).filter(
        lambda s: any(map(any, s))
    ),
    compressions=st.lists(st.sampled_from(["", "GZIP"]), min_size=1, max_size=2),
    batching=st.sampled_from(list(BATCHINGS.values())),
    batch_size=st.integers(1, 12),
    budget=st.sampled_from([8_000, 60_000, 2**28]),
    shuffle=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*just one value", "ignore:Missing")
def test_rows_give_back_every_list(tmp_path_factory, mode, shards, compressions, batching, batch_size, budget, shuffle):
    lengths = list(itertools.chain(*shards))
    files = sequences.write_lists(tmp_path_factory.mktemp("data"), lengths, list(map(len, shards)), compressions)
    options = {"batch_size": batch_size, "shuffle": shuffle, "seed": 1, "tuning": {"memory_budget": budget}}
    batching = None if mode == "streamed" else batching
    dataset = open_in(mode, files, inputs=sequences.EVERYTHING, batching=batching, **options)
    for _ in range(2):
        batches = list(dataset.as_numpy_iterator())
        assert sequences.rebuilt(batches, lengths) == sequences.once_each(lengths)
        assert all(len(batch["tokens"]) == batch_size for batch in batches[:-1])
        assert mode == "streamed" or (len(dataset), dataset.num_records) == (len(batches), len(lengths))


LENGTHS = (np.arange(90) ** 2 * 7 % 41).tolist()


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    return sequences.write_lists(tmp_path_factory.mktemp("data"), LENGTHS, [40, 30, 20], ["", "GZIP"])


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode in ("fast", "cached", "service")])
@pytest.mark.parametrize("batching", list(BATCHINGS)[1:])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["where", "mix"])
def test_arranged_lists_from_any_step_and_among_workers(lists, mode, batching, is_mixed):
    def opened(side, **keywords):
        options = {"batch_size": 48 if batching == "long records" else 12, "tuning": {"memory_budget": 40_000}}
        options |= {"batching": BATCHINGS[batching], "where": lambda f: (f["id"] % 3 > 0) == side, "seed": 1}
        return open_in(mode, lists, inputs=sequences.EVERYTHING | {"tags": "tags"}, **options | keywords)

    def as_lists(dataset):
        return [{name: part.tolist() for name, part in batch.items()} for batch in dataset.as_numpy_iterator()]

    sides = [sequences.once_each(LENGTHS, [n for n in range(90) if (n % 3 > 0) == side]) for side in (True, False)]
    dataset = mix([opened(True), opened(False)], [0.95, 0.05], steps=4) if is_mixed else opened(True)
    epochs = [list(dataset.as_numpy_iterator()) for _ in range(2)]
    assert [len(epoch) for epoch in epochs] == [len(dataset)] * 2
    if is_mixed:
        found, _ = sequences.rebuilt(itertools.chain(*epochs), LENGTHS)
        counts = [{found[token] for token in tokens} for tokens, _ in sides]
        assert all(max(each) - min(each) <= 1 for each in counts) and min(counts[0]) > 0 and max(counts[1]) == 1
    else:
        assert [sequences.rebuilt(epoch, LENGTHS) for epoch in epochs] == [sides[0]] * 2

    if mode == "service" and not is_mixed:  # Its shuffled batches overtake each other, so it cannot resume.
        dataset = opened(True, shuffle=False)
    dataset.set_position(position := dataset.get_position(steps=0) | {"epoch": 1, "step": 0})
    expected = as_lists(dataset)
    for step in range(1, len(dataset) + 1):
        dataset.set_position(position | {"step": step})
        assert as_lists(dataset) == expected[step:]
    for share in (Share(0, 1, 2), Share(1, 2, 2)):
        own = RecordDataset(
            dataset._pipeline.like(dataset._description.for_share(share)), cursor := Cursor(position["seed"], True)
        )
        cursor.seek(1)
        for mine, batch in zip(as_lists(own), expected, strict=True):
            rows = share.rows(len(batch["tokens"]))
            assert mine == {name: part[rows.start : rows.stop] for name, part in batch.items()} or not rows
