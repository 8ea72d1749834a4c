"""`Bucket` and `Pack` as users meet them. Their invariants are in test_rows.py."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Bucket, DataError, Image, Pack, Padded, Skip, Tuning, export, mix, parsed_tfrecords
from keras_dsops.callbacks import Resume
from tests.support.datasets import first
from tests.support.pictures import encoded
from tests.support.records import example, write
from tests.support.samples import picture
from tests.support.sequences import EVERYTHING, once_each, rebuilt, tokens_of, write_lists
from tests.support.transformer import assert_packed_loss_equals_padded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LENGTHS = (np.arange(120) ** 2 * 7 % 31 + 1).tolist()
TAGGING = {"inputs": "tokens", "label": "tags", "sample_weight": "tokens:mask", "batch_size": 8, "seed": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_lists(tmp_path_factory.mktemp("data"), LENGTHS, [70, 50])


def tagger(**keywords):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Hashing(20), keras.layers.Embedding(20, 7)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **keywords)
    return model


def test_a_packed_loss_equals_the_padded_one():
    assert_packed_loss_equals_padded()


@pytest.mark.parametrize("batching", [Bucket("tokens", widths=3), Pack("tokens", 16, split=True)])
def test_fit_is_resumed_exactly(files, tmp_path, batching):
    class Stop(keras.callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            if self.steps == 21:
                raise InterruptedError

    def trained(directory, *callbacks):
        dataset, model = parsed_tfrecords(files, batching=batching, **TAGGING), tagger()
        model.fit(dataset, epochs=2, callbacks=[Resume(directory, dataset, save_freq=2), *callbacks], verbose=0)
        return model.get_weights()[0].tolist()

    with pytest.raises(InterruptedError):
        trained(tmp_path / "broken", Stop())
    assert trained(tmp_path / "broken") == trained(tmp_path / "whole")


def test_a_position_is_tied_to_its_batching(files):
    kinds = [None, Bucket("tokens"), Bucket("tokens", widths=3), Pack("tokens", 40), Pack("tokens", 40, split=True)]
    datasets = [parsed_tfrecords(files, batching=batching, **TAGGING) for batching in kinds]
    for one, other in zip(datasets, [*datasets[1:], datasets[0]], strict=True):
        with pytest.raises(ValueError, match="batching was"):
            one.set_position(other.get_position())


def test_unshuffled_buckets_keep_the_order_of_the_files(files):
    dataset = parsed_tfrecords(files, batching=Bucket("tokens", widths=2), shuffle=False, batch_size=3)
    batches = list(dataset.as_numpy_iterator())
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(120))
    assert len({batch["tokens"].shape[1] for batch in batches}) == 2


def test_lists_that_agree_with_the_bucketed_one_follow_it(tmp_path):
    rows = [{"a": [1] * n, "tags": [2] * n, "b": [3] * (9 - n), "c": [4] * (n % 2 + 1)} for n in (1, 2, 7)]
    file = write(tmp_path / "a", rows)

    def widths(by, **features):
        inputs, bucket = {name: name for name in rows[0]}, Bucket(by, widths=[4, 8])
        dataset = parsed_tfrecords(file, features or None, inputs=inputs, batching=bucket, batch_size=1, shuffle=False)
        return [[batch[name].shape[1] for name in inputs] for batch in dataset]

    assert widths("a") == [[4, 4, 8, 2], [4, 4, 7, 1], [8, 8, 2, 2]]
    assert widths(["a", "b"], a=Padded(5, truncate=True)) == [[5, 5, 8, 2], [5, 5, 8, 1], [5, 5, 8, 2]]


def test_widths_are_multiples(files):
    dataset = parsed_tfrecords(
        files, {"tokens": Padded(multiple=8)}, inputs="tokens", batching=Bucket("tokens"), batch_size=4
    )
    assert {batch.shape[1] for batch in dataset} == {8, 16, 24, 32} and "[8, 16, 24, 32]" in dataset.describe()


def test_packing_repeats_single_values_and_truncates_all_lists(files):
    inputs = EVERYTHING | {"id": "id", "tags": "tags"}
    tuning, features = Tuning(deterministic=False, memory_budget=2**16), {"tokens": Padded(20, truncate=True)}
    dataset = parsed_tfrecords(files, features, inputs=inputs, batching=Pack("tokens", 25), batch_size=2, tuning=tuning)
    cut = np.minimum(LENGTHS, 20)
    assert rebuilt(dataset.as_numpy_iterator(), cut) == once_each(cut) and dataset.num_records == 120
    assert dataset.element_spec["id"].shape == [None, 25] and "packed into" in dataset.describe()


@pytest.mark.parametrize("batching", [Bucket("tokens"), Pack("tokens", 40)])
@pytest.mark.filterwarnings("ignore:.*rows to")
def test_remainders(files, batching):
    options = TAGGING | {"batch_size": 7, "batching": batching, "shuffle": False}
    kept, dropped, padded = (parsed_tfrecords(files, remainder=r, **options) for r in ("keep", "drop", "pad"))
    assert len(kept) == len(padded) == len(dropped) + 1 == len(list(dropped)) + 1
    assert {len(x) for x, _, _ in padded} == {7} and sum(w.numpy().sum() for _, _, w in padded) == sum(LENGTHS)
    model = tagger()
    assert model.evaluate(padded, verbose=0) == model.evaluate(kept, verbose=0)


def test_random_frames(tmp_path):
    half = np.concatenate([np.zeros((2, 1, 3), np.uint8), np.full((2, 1, 3), 255, np.uint8)], 1)
    rows = [{"clip": [tf.io.encode_png(half // (n + 1)).numpy()] * (n % 3 + 1)} for n in range(30)]
    file, features = write(tmp_path / "a", rows), {"clip": Image(2, random_flip=True)}
    for keywords in ({"batching": Pack("clip", 4)}, {"batching": Bucket("clip"), "sample": lambda f: 1}):
        dataset = parsed_tfrecords(file, features, inputs={"clip": "clip", "mask": "clip:mask"}, seed=0, **keywords)
        real = np.concatenate([batch["clip"][batch["mask"]] for batch in dataset.as_numpy_iterator()])
        assert len(real) == 60 and 10 < np.count_nonzero(real[:, 0, 0, 0]) < 50


def test_a_mix_of_packed_and_padded_rows(files):
    packed = parsed_tfrecords(files, inputs=EVERYTHING, batching=Pack("tokens", 32), batch_size=8)
    padded = parsed_tfrecords(files, {"tokens": Padded(32)}, inputs=EVERYTHING, batch_size=8)
    mixed = mix([packed, padded], [1, 1], steps=30)
    assert mixed.element_spec["tokens"].shape == [None, 32]
    assert min(rebuilt(mixed.as_numpy_iterator(), LENGTHS)[0].values()) >= 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"batching": Pack("tokens", 20)},
            r"record 2 at byte \d+: .*length 29.*split=True.*Padded\(20, truncate=True\)",
        ),
        ({"batching": Bucket("tokens", widths=[8, 20])}, r"record 2 at .*last of `widths` is 20.*truncate=True"),
        ({"batching": Pack("tokens", 40), "label": "y"}, "one value a record, use `Bucket`"),
        ({"batching": Pack("tokens", 40), "sample": lambda f: 0.5}, "pack them apart, and `mix`"),
        ({"batching": Pack("tokens", 4000), "remainder": "drop"}, "leaves nothing of 1 rows"),
        ({"batching": Pack("tokens", 40), "features": {"tags": tf.io.RaggedFeature(tf.int64)}}, "no place for 'tags'"),
        ({"batching": Bucket("tokens"), "index": False}, "`batching`.* need an index"),
        ({"batching": Bucket("token")}, "Did you mean 'tokens'"),
        ({"batching": Bucket("tokens:length")}, "must name a stored list"),
        ({"batching": "pack"}, "must be a `Bucket`, a `Pack` or a `Slide`"),
        ({"where": lambda f: f["tokens:mask"]}, "exists only in batches"),
    ],
)
def test_mistakes(files, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parsed_tfrecords(files, **keywords)


@pytest.mark.parametrize(
    "make", [lambda: Bucket(3), lambda: Bucket("a", widths=[]), lambda: Bucket("a", widths=999), lambda: Pack("a", 0)]
)
def test_wrong_options(make):
    with pytest.raises((TypeError, ValueError), match="must be"):
        make()


def test_lists_that_cannot_be_packed(tmp_path):
    photo = encoded(picture(2, 2), "PNG")
    rows = [{"a": [1, 2], "b": [3, 4], "c": [], "p": photo}, {"a": [5], "b": [6, 7, 8], "c": [], "p": photo}]
    file, both = write(tmp_path / "a", rows), {"inputs": {"a": "a", "b": "b"}, "batching": Pack(["a", "b"], 4)}
    with pytest.raises(DataError, match=r"record 1 .*'a' has length 1 and 'b' 3"):
        parsed_tfrecords(file, **both)
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert first(file, on_error=Skip(1), **both) == {"a": [[1, 2, 0, 0]], "b": [[3, 4, 0, 0]]}
    with pytest.raises(DataError, match="nothing to pack"):
        parsed_tfrecords(file, inputs="c", batching=Pack("c", 4))
    with pytest.raises(ValueError, match="no place for 'p'"):
        parsed_tfrecords(file, {"a": Padded(), "p": Image()}, batching=Pack("a", 4))


def test_varying_widths_under_xla_get_one_warning(tmp_path):
    def warnings_of(jit_compile=True, **keywords):
        files = write_lists(tmp_path, [2, 3, 3, 2])
        dataset = parsed_tfrecords(files, inputs="tokens", label="y", shuffle=False, **keywords)
        model = keras.Sequential([keras.layers.Lambda(lambda x: keras.ops.mean(x, 1, True)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            model.fit(dataset, validation_data=dataset, verbose=0, shuffle=False)
        return [str(each.message) for each in caught if each.category is UserWarning]

    [warning] = warnings_of()
    assert "batching=keras_dsops.Bucket('tokens')" in warning and "keras_dsops.Padded(length)" in warning
    [warning] = warnings_of(features={"tokens": Padded(4)}, transform=lambda x: x[:, : tf.reduce_max(x)])
    assert "output_sequence_length" in warning
    assert not warnings_of(batching=Bucket("tokens")) and not warnings_of(features={"tokens": Padded(4)})
    assert not warnings_of(jit_compile=False)


@pytest.mark.parametrize("batching", [Bucket("tokens", widths=[8, 40]), Pack("tokens", 40, split=True)])
def test_an_exported_model_takes_ordinary_records(files, tmp_path, batching):
    inputs = {"tokens": "tokens", "positions": "tokens:positions", "segments": "tokens:segments", "y": "y"}
    dataset = parsed_tfrecords(files, batching=batching, **TAGGING | {"inputs": inputs})
    x = dataset.keras_inputs()
    model = keras.Model(
        x, keras.layers.Lambda(lambda x: tf.stack([tf.cast(x[name], "float32") for name in list(inputs)[:3]], 1))(x)
    )
    export(model, tmp_path, dataset)
    served, width = tf.saved_model.load(tmp_path), getattr(batching, "length", 8)

    def answer(*lengths):
        return served.serve([example({"tokens": tokens_of(0, n), "tags": [0] * n, "y": 1}) for n in lengths]).numpy()

    assert answer(3, 0).shape == (2, 3, width) and not answer(3, 0)[1].any()
    assert answer(3, 0)[0, :, :4].tolist() == [[1, 2, 3, 0], [0, 1, 2, 0], [1, 1, 1, 0]]
    if isinstance(batching, Bucket):
        assert answer(9).shape[2] == 40 and answer(50)[0, 0].tolist() == tokens_of(0, 50)
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match="has 50 values, but the model takes rows of 40"):
        answer(50)
    with pytest.raises(ValueError, match="shuffle=False"):
        model.predict(dataset, verbose=0)
