"""Peeks and overlapping passes, and what cannot stand in for a position."""

import copy
import pickle

import keras
import pytest
import tensorflow as tf

from keras_dsops import Skip, parsed_tfrecords
from tests.support.datasets import id_batches
from tests.support.records import write_shards


@pytest.fixture
def open_dataset(tmp_path):
    """Six steps an epoch."""
    files = write_shards(tmp_path / "data", [30, 13])
    return lambda **options: parsed_tfrecords(files, batch_size=8, seed=1, **options)


@pytest.fixture
def epochs(open_dataset):
    dataset = open_dataset()
    return [id_batches(dataset) for _ in range(5)]


def place(dataset, *steps):
    position = dataset.get_position(*steps)
    return position["epoch"], position["step"]


def first_ids(iterator):
    return next(iterator)["id"].numpy().tolist()


def test_a_peek_moves_neither_the_position_nor_the_order_of_a_loop(open_dataset, epochs):
    dataset, batches, places = open_dataset(), [], []
    for _ in range(2):
        for batch in dataset:
            next(iter(dataset))
            batches.append(batch["id"].numpy().tolist())
            places.append(place(dataset))
    assert batches == epochs[0] + epochs[1]
    assert places == [divmod(steps, 6) for steps in range(1, 13)]


@pytest.mark.parametrize("look", [list, lambda dataset: list(dataset.take(1))])
def test_other_reading_inside_a_loop_keeps_its_order(open_dataset, epochs, look):
    dataset = open_dataset()
    for _ in dataset:
        look(dataset)
    assert place(dataset) == (1, 0) and id_batches(dataset) == epochs[1]


def test_a_peek_does_not_move_a_position_given_in_steps(open_dataset):
    dataset = open_dataset()
    batches = iter(dataset.take(5))
    next(batches), next(batches), next(iter(dataset))
    assert place(dataset, 2) == (0, 2)


def test_passes_that_are_no_peeks_each_take_an_epoch(open_dataset, epochs):
    dataset = open_dataset()
    assert len(list(zip(dataset, dataset, strict=False))) == 6 and id_batches(dataset) == epochs[2]

    dataset = open_dataset()
    assert first_ids(iter(dataset)) == epochs[0][0]
    held = iter(dataset)
    assert first_ids(held) == epochs[1][0]
    assert [first_ids(iter(dataset)) for _ in range(2)] == [epochs[2][0], epochs[3][0]]
    assert id_batches(dataset) == epochs[4] and place(dataset) == (5, 0)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: dataset.repeat().prefetch(2)])
def test_a_callbacks_peek_does_not_change_what_fit_trains_on(open_dataset, wrap):
    def losses(*events):
        keras.utils.set_random_seed(0)
        dataset, model = open_dataset(inputs="x", label="y"), keras.Sequential([keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        peeker = keras.callbacks.LambdaCallback(**dict.fromkeys(events, lambda *_, **__: next(iter(dataset))))
        return model.fit(wrap(dataset), epochs=3, steps_per_epoch=6, callbacks=[peeker], verbose=0).history["loss"]

    assert losses("on_train_begin", "on_train_batch_begin", "on_epoch_end") == losses()


@pytest.mark.parametrize(
    "save",
    [
        lambda iterator, path: pickle.dumps(iterator),
        lambda iterator, path: copy.deepcopy(iterator),
        lambda iterator, path: tf.train.Checkpoint(data=iterator).save(str(path)),
    ],
)
def test_saving_an_iterator_is_refused_with_advice_that_works(open_dataset, epochs, tmp_path, save):
    dataset, later = open_dataset(), open_dataset()
    iterator = iter(dataset)
    next(iterator)
    with pytest.raises(TypeError, match=r"get_position.*set_position.*Resume"):
        save(iterator, tmp_path / "checkpoint")
    later.set_position(dataset.get_position())
    assert first_ids(iter(later)) == epochs[0][1]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_position_in_a_split_that_has_since_been_corrected(tmp_path):
    [file] = write_shards(tmp_path, [100]).iterdir()
    file.write_bytes(file.read_bytes()[:20] + b"!" + file.read_bytes()[21:])
    dataset = parsed_tfrecords(file, batch_size=10, validation_split=0.2, subset="training", on_error=Skip(1))
    position = dataset.get_position() | {"step": 3}
    del position["data"]["lost_records"]
    position["data"]["records"] += 1
    with pytest.warns(UserWarning, match="split has been corrected"):
        dataset.set_position(position)
    assert len(list(dataset)) == len(dataset) - 3
