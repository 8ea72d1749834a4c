"""`fit`, `evaluate`, `predict` and a plain loop each get the data that is right for them."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_dsops import ClassLabel, Tuning, distribute, from_tfds, mix, parsed_tfrecords
from keras_dsops.callbacks import Resume
from keras_dsops.tfdata.derived import DerivedDataset
from tests.support.datasets import ids
from tests.support.models import Regressor, Seen, compiled
from tests.support.processes import finish, fork_python
from tests.support.records import write_shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ALL, AUGMENTED = list(range(21)), 1000


def augment(batch, seed):
    return batch[0] | {"id": batch[0]["id"] + AUGMENTED}, batch[1]


@pytest.fixture
def opened(tmp_path):
    files = write_shards(tmp_path / "data", [21])
    return lambda **options: parsed_tfrecords(files, **{"label": "y", "batch_size": 8, "seed": 0} | options)


def read_by(method, dataset, **keywords):
    model = compiled(Regressor((seen := Seen()).note), run_eagerly=True)
    model({"id": tf.zeros([0], tf.int64), "x": tf.zeros([0, 2])})
    getattr(model, method)(dataset, verbose=0, **keywords)
    return seen.take()


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: distribute(data, tf.distribute.get_strategy())])
@pytest.mark.parametrize("shuffle", [None, False])
def test_only_fit_samples_augments_and_drops(opened, shuffle, wrap):
    dataset = wrap(opened(shuffle=shuffle, augment=augment, sample=lambda f: 2.0 * (f["id"] < 13), remainder="drop"))
    trained = read_by("fit", dataset)
    assert len(trained) == 24 and set(trained) <= set(range(AUGMENTED, AUGMENTED + 13))
    assert sorted(read_by("evaluate", dataset)) == ALL
    assert sorted(read_by("fit", dataset, validation_data=dataset)[24:]) == ALL
    assert shuffle is None or read_by("predict", dataset) == ALL


def test_what_is_written_out_wins(opened):
    assert sorted(read_by("evaluate", opened(augment=augment, training=True))) == [n + AUGMENTED for n in ALL]
    assert read_by("fit", opened(augment=augment, training=False, shuffle=False, remainder="drop")) == ALL
    assert read_by("predict", opened(shuffle=True)) == ids(opened()) != ALL


def test_a_validation_subset_is_held_out_except_in_fit(opened):
    held_out = opened(validation_split=0.5, subset="validation", augment=augment, remainder="drop")
    own = held_out.column("id").tolist()
    assert ids(held_out) == read_by("predict", held_out) == own and len(own) > 8
    trained = [number - AUGMENTED for number in read_by("fit", held_out)]
    assert len(trained) == 8 and set(trained) < set(own) and trained != sorted(trained)
    with pytest.raises(ValueError, match="shuffle=True"):
        read_by("fit", held_out.cache())


def test_predict_keeps_file_order_where_batches_could_overtake(opened):
    dataset = opened(shuffle=False, tuning=Tuning(deterministic=False))
    assert read_by("predict", dataset) == ALL and next(iter(dataset._views.values()))._description.tuning.deterministic


def test_a_mix_is_not_augmented_in_evaluate(opened):
    mixed = mix([opened(augment=augment), opened(augment=augment, cache=True)], [1, 1])
    assert min(read_by("fit", mixed)) >= AUGMENTED > max(read_by("evaluate", mixed))


CALLS = {
    "apply": lambda data: data.apply(lambda each: tf.data.Dataset.prefetch(each, 1)),
    "batch": lambda data: data.unbatch().batch(5),
    "bucket_by_sequence_length": lambda data: data.unbatch().bucket_by_sequence_length(lambda *_: 1, [2], [4, 4]),
    "concatenate": lambda data: data.take(0).concatenate(data),
    "enumerate": lambda data: data.enumerate().map(lambda _, batch: batch),
    "filter": lambda data: data.filter(lambda *_: True),
    "flat_map": lambda data: data.flat_map(lambda *batch: tf.data.Dataset.from_tensors(batch)),
    "group_by_window": lambda data: data.group_by_window(lambda *_: tf.constant(0, "int64"), lambda _, each: each, 2),
    "ignore_errors": lambda data: data.map(lambda *batch: batch).ignore_errors(),
    "interleave": lambda data: data.interleave(lambda *batch: tf.data.Dataset.from_tensors(batch)),
    "padded_batch": lambda data: data.unbatch().padded_batch(5),
    "rebatch": lambda data: data.rebatch(5),
    "repeat": lambda data: data.repeat(1).shard(1, 0).shuffle(2).skip(0).with_options(tf.data.Options()),
    "scan": lambda data: data.scan(0, lambda state, batch: (state, batch)).take_while(lambda *_: True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_guarantees_hold_after_a_method(opened, name):
    dataset = CALLS[name](opened(augment=augment))
    assert sorted(read_by("evaluate", dataset)) == ALL
    with pytest.raises(ValueError, match="shuffle=False"):
        read_by("predict", dataset)


def test_no_method_that_gives_a_dataset_is_left_as_it_is():
    stock = {name for name, value in vars(tf.data.Dataset).items() if inspect.isfunction(value) and name[0] != "_"}
    assert stock - vars(DerivedDataset).keys() == {"cardinality", "get_single_element", "options", "reduce", "save"}


def test_what_keeps_or_hides_the_batches_of_a_plain_loop_is_refused_where_that_matters(opened, tmp_path):
    def hidden(dataset):
        return tf.data.Dataset.zip(dataset, tf.data.Dataset.range(9)).map(lambda batch, _: batch)

    for wrap in (hidden, lambda data: data.cache()):
        assert sorted(read_by("evaluate", wrap(opened(transform=dict)))) == ALL
        assert min(read_by("fit", wrap(opened(augment=augment)), shuffle=False)) == AUGMENTED
        with pytest.raises((ValueError, tf.errors.OpError), match="training=False"):
            read_by("evaluate", wrap(opened(augment=augment)))
        with pytest.raises((ValueError, tf.errors.OpError), match="shuffle=False"):
            read_by("predict", wrap(opened()))


COLLECTING = """
import gc, sys, time
from keras_dsops import parsed_tfrecords

def let_other_threads_end(phase, _):  # As a slow finalizer does.
    if phase == "start" and (frame := sys._getframe().f_back) and frame.f_code.co_name == "keras_calls":
        time.sleep(0.02)

dataset = parsed_tfrecords(sys.argv[1], batch_size=8)
next(iter(dataset))
gc.freeze()
gc.callbacks.append(let_other_threads_end)
for threshold in [1, 2, 3, 4] * 10:
    gc.set_threshold(threshold)
    next(iter(dataset))
print(gc.isenabled())
gc.disable()
next(iter(dataset))
print(gc.isenabled())
"""


def test_looking_for_keras_in_threads_that_end_does_not_crash_and_leaves_the_collector_as_it_was(tmp_path):
    assert finish(fork_python("-c", COLLECTING, write_shards(tmp_path, [21]))).split() == ["True", "False"]


def test_functions_see_their_variables_as_they_were(opened):
    step = 100
    dataset = opened(augment=augment, transform=lambda x: x | {"id": x["id"] + step})
    dataset = dataset.map(lambda x, y: (x | {"id": x["id"] + step}, y))
    step = 0
    assert sorted(read_by("evaluate", dataset)) == [number + 200 for number in ALL]


def test_wrong_validation_data_is_refused_before_the_first_step(opened):
    model = compiled(Regressor((seen := Seen()).note))
    with pytest.raises(ValueError, match="only inputs"):
        model.fit(opened(), validation_data=opened(label=None), verbose=0)
    assert not seen.take()
    with pytest.raises(ValueError, match="neither `y` nor `sample_weight`"):
        model.fit(opened(), np.zeros(21), verbose=0)


PEEKS = {
    "next": lambda data: next(iter(data)),
    "take": lambda data: list(data.take(1)),
    "map": lambda data: next(iter(data.map(lambda *batch: batch).prefetch(2))),
    "repeat": lambda data: next(iter(data.repeat())),
    "numpy": lambda data: next(data.as_numpy_iterator()),
    "an iterator that is kept": lambda data: (iterator := iter(data), next(iterator)),
    "evaluate": lambda data: sorted(read_by("evaluate", data)) == ALL,
}


@pytest.mark.parametrize("peek", PEEKS)
@pytest.mark.parametrize("step", [1, 2])
def test_a_position_outlasts_a_peek(opened, peek, step):
    dataset, twin = opened(), opened()
    first, second = ids(twin), ids(twin)
    dataset.set_position(dataset.get_position() | {"step": step})
    kept = [PEEKS[peek](dataset) for _ in range(2)]
    assert all(kept) and ids(dataset) == first[8 * step :] and ids(dataset) == second


def test_fit_uses_a_position_up_also_beside_resume(opened, tmp_path):
    dataset, twin = opened(), opened()
    expected = ids(twin)[16:] + ids(twin)
    for callbacks in ([], [Resume(tmp_path / "saved", dataset)]):
        dataset.set_position(twin.get_position() | {"epoch": 0, "step": 2})
        assert read_by("fit", dataset, epochs=2, callbacks=callbacks) == expected
    unshuffled = opened(shuffle=False, sample=lambda f: 2.0)
    unshuffled.set_position(unshuffled.get_position() | {"step": 1})
    with pytest.raises(ValueError, match=r"position that was set.*training=True"):
        read_by("fit", unshuffled)


def test_resume_follows_the_data_that_only_fit_samples(opened, tmp_path):
    def run(directory, epochs):
        dataset = opened(shuffle=False, sample=lambda f: 0.5)
        return read_by("fit", dataset, epochs=epochs, callbacks=[Resume(tmp_path / directory, dataset)])

    assert run("parts", 1) + run("parts", 2) == run("whole", 2)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Its test split has no labels."""
    features = tfds.features.FeaturesDict({"id": np.int64, "y": tfds.features.ClassLabel(names=["a", "b"])})
    splits = {
        name: [(n, {"id": n, "y": -1 if name == "test" else n % 2}) for n in ALL]
        for name in ("train", "validation", "test")
    }
    directory = tmp_path_factory.mktemp("tfds")
    return tfds.dataset_builders.store_as_tfds_dataset("toy", "1.0.0", features, splits, data_dir=directory).data_dir


@pytest.mark.parametrize(
    ("split", "is_held_out"), [("test", True), ("validation[:50%]+test", True), ("train", False), ("train+test", False)]
)
def test_which_splits_of_tfds_are_held_out(toy, split, is_held_out):
    dataset = from_tfds(toy, split, inputs="id", augment=lambda x, seed: x + AUGMENTED)
    assert (ids(dataset) == dataset.column("id").tolist()) == is_held_out == (max(ids(dataset)) < AUGMENTED)


@pytest.mark.parametrize("features", [None, {"y": ClassLabel()}])
def test_a_class_of_minus_one_is_no_label(toy, features):
    both, test = from_tfds(toy, ["validation+test", "test"], features=features, inputs=["id"], label="y")
    model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    assert len(model.predict(test, verbose=0)) == 21 and set(test.column("y")) == {-1}
    for method in (model.evaluate, model.fit):
        with pytest.raises(ValueError, match=r'has no label.*where=lambda f: f\["y"\] >= 0'):
            method(both, verbose=0)
    model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
    assert model.evaluate(both, verbose=0) == pytest.approx(np.log(2))
