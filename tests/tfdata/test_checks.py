"""Ordinary calls of `fit`, `evaluate` and `predict` give the right number, or say why not."""

import copy
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Image, Mask, Padded, distribute, export, parsed_tfrecords
from tests.support.records import example, write, write_shards
from tests.support.shapes import png

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
layers = keras.layers


def regression(batch_size=None, **keywords):
    model = keras.Sequential([keras.Input([2], batch_size=batch_size), layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(1e-3), "mse", metrics=["mae"], **keywords)
    return model


def table(directory, records, **keywords):
    return parsed_tfrecords(write_shards(directory, [records]), **{"inputs": "x", "label": "y"} | keywords)


LABELS = {
    "a class for each token": ((4,), "int64", (4, 3), "sparse_categorical_crossentropy"),
    "a class for each pixel": ((4, 4), "int64", (4, 4, 3), "sparse_categorical_crossentropy"),
    "a mask with a channel": ((4, 4, 1), "int64", (4, 4, 3), "sparse_categorical_crossentropy"),
    "a vector for each token": ((4, 3), "float32", (4, 3), "mse"),
    "a vector for each pixel": ((4, 4, 3), "float32", (4, 4, 3), "mse"),
    "several classes": ((4,), "int64", (4,), "binary_crossentropy"),
    "a vector": ((4,), "float32", (4,), "mse"),
}


@pytest.mark.parametrize("label", LABELS)
def test_fillers_have_no_weight_in_any_shape_of_loss(tmp_path, label):
    shape, dtype, output_shape, loss = LABELS[label]
    file = write(tmp_path / "a", [{"x": 1.0, "y": np.ones(shape, dtype)}])
    features = {"y": tf.io.FixedLenFeature(shape, dtype)}
    [(_, y, weight)] = parsed_tfrecords(file, features, inputs="x", label="y", batch_size=4, remainder="pad")
    function, predicted = keras.losses.get(loss), np.full((4, *output_shape), 0.25, "float32")
    weighted = keras.src.losses.LossFunctionWrapper(function, reduction=None)(y, predicted, weight)
    expected = np.array(function(y, predicted))
    expected[1:] = 0
    np.testing.assert_allclose(np.reshape(weighted, expected.shape), expected, rtol=1e-6)
    assert dtype != "float32" or len(shape) > 1 or weight.shape == [4]


WRAPPERS = {
    "direct": lambda dataset: dataset,
    "derived": lambda dataset: dataset.map(lambda x, *rest: (x * 2, *rest)).prefetch(2),
    "distributed": lambda dataset: distribute(dataset, tf.distribute.get_strategy()).prefetch(2),
    "derived and distributed": lambda dataset: distribute(dataset.prefetch(2), tf.distribute.get_strategy()),
}


@pytest.mark.parametrize(("wrapper", "index"), [*((name, True) for name in WRAPPERS), ("direct", False)])
def test_evaluate_and_predict_leave_padding_rows_out(tmp_path, wrapper, index):
    kept = table(tmp_path, 33, shuffle=False)
    padded = table(
        tmp_path, 33, shuffle=False, remainder="pad", index=index, transform=lambda x: tf.reshape(x, [32, 2])
    )
    kept, padded, model = WRAPPERS[wrapper](kept), WRAPPERS[wrapper](padded), regression()
    scores = model.evaluate(kept, verbose=0)
    assert model.evaluate(padded, verbose=0) == pytest.approx(scores)
    np.testing.assert_array_equal(model.predict(padded, verbose=0), model.predict(kept, verbose=0))
    model.optimizer.learning_rate = 0
    assert model.fit(kept, validation_data=padded, verbose=0).history["val_mae"] == pytest.approx(scores[1:])


@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_a_model_that_takes_only_full_batches_is_scored_on_each_record_once(tmp_path, remainder):
    kept, model = table(tmp_path, 33, shuffle=False), regression(batch_size=32)
    dataset = table(tmp_path, 33, shuffle=False, remainder=remainder)
    assert model.evaluate(dataset, verbose=0) == pytest.approx(regression().evaluate(kept, verbose=0))
    for _ in range(2):
        np.testing.assert_array_equal(model.predict(dataset, verbose=0), regression().predict(kept, verbose=0))
    assert len(model.predict(np.ones((64, 2)), verbose=0)) == 64
    with pytest.raises(ValueError, match="cannot be told from real ones"):
        model.predict(dataset.skip(1), verbose=0)


def test_padding_rows_count_neither_in_the_logs_of_fit_nor_after_a_cache(tmp_path):
    kept, padded = (table(tmp_path, 33, shuffle=False, remainder=each, sample_weight="y") for each in ("keep", "pad"))
    expected = regression().fit(kept, verbose=0).history
    found = regression().fit(padded, verbose=0).history
    assert found == {name: pytest.approx(values) for name, values in expected.items()}
    list(cached := padded.cache())
    assert regression().evaluate(cached, verbose=0) == pytest.approx(regression().evaluate(kept, verbose=0))
    assert len(regression().predict(cached, verbose=0)) == 33
    with pytest.raises(ValueError, match="would keep the rows"):
        regression().evaluate(padded.cache(str(tmp_path / "cache")), verbose=0)
    with pytest.raises(ValueError, match="drops the weights"):
        regression().fit(padded.map(lambda x, y, _: (x, y)), verbose=0)


@pytest.mark.parametrize("count", [2, tf.Variable(2)], ids=["static", "known only when it runs"])
def test_padding_rows_are_not_guessed_after_a_transform_that_adds_rows(tmp_path, count):
    dataset = table(tmp_path, 33, shuffle=False, remainder="pad", transform=lambda x: tf.repeat(x, count, 0))
    with pytest.raises(ValueError, match=r'changes the number of rows.*remainder="keep"'):
        regression().predict(dataset, verbose=0)


@pytest.mark.parametrize("wrapper", ["direct", "distributed"])
def test_class_weights_multiply_the_padding_weights(tmp_path, wrapper):
    padded, ours, theirs = table(tmp_path, 5, shuffle=False, remainder="pad", batch_size=8), regression(), regression()
    [(x, y, _)] = padded
    ours.fit(WRAPPERS[wrapper](padded), class_weight={0: 2, 1: 5}, verbose=0)
    theirs.train_on_batch(x[:5], y[:5], np.float32([2, 5, 2, 5, 2]))
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], rtol=1e-6)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_predicting_on_shuffled_data_is_refused(tmp_path, wrapper):
    with pytest.raises(ValueError, match="`shuffle=False`"):
        regression().predict(WRAPPERS[wrapper](table(tmp_path, 9)), verbose=0)


@pytest.mark.parametrize("wrapper", ["direct", "distributed"])
@pytest.mark.parametrize(("records", "index"), [(45, True), (40, False), (45, False)])
def test_a_rounded_down_step_count_gives_even_epochs(tmp_path, records, index, wrapper):
    dataset, model, counts = table(tmp_path, records, batch_size=10, index=index), regression(), []
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(int(model.optimizer.iterations.numpy()))
    )
    model.fit(WRAPPERS[wrapper](dataset), steps_per_epoch=records // 10, epochs=4, callbacks=[count], verbose=0)
    assert counts == [4, 8, 12, 16]


@pytest.mark.parametrize("steps", [4, 6])
def test_a_step_count_above_the_length_is_that_of_each_epoch(tmp_path, steps):
    dataset, model, counts = table(tmp_path, 25, batch_size=10), regression(), []
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(int(model.optimizer.iterations.numpy()))
    )
    model.fit(dataset, steps_per_epoch=steps, epochs=3, callbacks=[count], verbose=0)
    assert len(dataset) == 3 and counts == [steps, 2 * steps, 3 * steps]


def test_a_forgotten_label_and_a_string_label(tmp_path):
    file = write(tmp_path / "a", [{"x": [0.0, 1.0], "kind": kind} for kind in (b"cat", b"dog", b"cat")])
    model = regression()
    with pytest.raises(ValueError, match=r"only inputs.*label="):
        model.fit(parsed_tfrecords(file, inputs="x"))
    dataset = parsed_tfrecords(file, inputs="x", label="kind", shuffle=False)
    with pytest.raises(ValueError, match=r"label that is a string.*ClassLabel"):
        model.fit(dataset)
    classes = dataset.adapt(layers.StringLookup(num_oov_indices=0), "kind")
    numbered = dataset.map(lambda x, y, *rest: (x, classes(y), *rest))
    assert model.evaluate(numbered, verbose=0)[1] == pytest.approx(2 / 3)


def test_an_unused_string_column_does_not_stop_a_model_that_keras_would_compile(tmp_path, monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    dataset = parsed_tfrecords(write(tmp_path / "a", [{"x": [1.0, 2.0], "name": b"a", "y": 3.0}]), label="y")

    class Ignoring(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = regression()

        def call(self, x):
            return self.inner(x["x"])

    model = Ignoring()
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
        model.compile("sgd", "mse")
    assert model.jit_compile
    with pytest.warns(UserWarning, match=r"XLA.*x\['name'\].*inputs="):
        assert model.fit(dataset, verbose=0).history["loss"] == [0]


def test_a_dataset_cannot_be_pickled_and_says_what_to_do(tmp_path):
    dataset = table(tmp_path, 9)
    for attempt in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="get_position"):
            attempt(dataset)
    assert len(list(copy.copy(dataset))) == 1


def shift(x, training="default"):
    return x + {True: 100, False: 0}[training]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [100]),
        ({"shuffle": False}, [0]),
        ({"training": False}, [0]),
        ({"shuffle": False, "training": True}, [100]),
        ({"validation_split": 0.5, "subset": "validation"}, [0]),
        ({"validation_split": 0.5, "subset": "both", "shuffle": False, "training": True}, [100, 0]),
        ({"transform": functools.partial(shift, training=False)}, [0]),
        ({"transform": tf.function(shift)}, [100]),
        ({"transform": lambda x, training: shift(x, training), "shuffle": False}, [0]),
    ],
)
def test_what_a_transform_is_told(tmp_path, keywords, expected):
    built = parsed_tfrecords(write(tmp_path / "a", [{"x": 0}] * 8), inputs="x", **{"transform": shift} | keywords)
    assert [int(next(iter(part))[0]) for part in (built if type(built) is tuple else [built])] == expected


class Zeroing(keras.Layer):
    def call(self, x, training=True):
        return tf.nn.dropout(x, 0.5) if training else x


@pytest.mark.parametrize("form", ["function", "layer", "inside a function", "inside a model"])
def test_randomness_is_off_for_validation_and_serving(tmp_path, form):
    layer = Zeroing()
    transform = {
        "function": layer.call,
        "layer": layer,
        "inside a function": lambda x: layer(x),
        "inside a model": keras.Sequential([layers.Dropout(0.5)]),
    }[form]
    file = write(tmp_path / "a", [{"x": [1.0] * 50}] * 8)
    training, validation = parsed_tfrecords(file, inputs="x", transform=transform, validation_split=0.5, subset="both")
    export(keras.Sequential([keras.Input([50]), layers.Identity()]), tmp_path / "served", training)
    served = tf.saved_model.load(tmp_path / "served").serve([example({"x": [1.0] * 50})])
    assert [np.min(batch) for batch in (next(iter(training)), next(iter(validation)), served)] == [0, 1, 1]


def test_randomness_that_stays_on_is_refused(tmp_path):
    noisy = {"transform": lambda x: x + tf.random.normal([])}
    with pytest.raises(ValueError, match="argument `training`"):
        table(tmp_path / "data", 9, training=False, **noisy)
    with pytest.raises(ValueError, match="exported model"):
        export(regression(), tmp_path / "served", table(tmp_path / "data", 9, **noisy))
    with pytest.raises(ValueError, match="training=True"):
        regression().evaluate(table(tmp_path / "data", 9, **noisy), verbose=0)
    assert np.isfinite(regression().evaluate(table(tmp_path / "data", 9, training=True, **noisy), verbose=0)).all()


def test_training_switches_the_randomness_of_images(tmp_path):
    pictures = [tf.io.encode_png(np.uint8([[[n], [255]]])).numpy() for n in range(32)]
    file = write(tmp_path / "a", [{"photo": picture} for picture in pictures])

    def flipped(**keywords):
        [batch] = parsed_tfrecords(file, {"photo": Image(channels=1, random_flip=True)}, inputs="photo", **keywords)
        return np.max(batch[:, 0, 0]) == 255

    assert [flipped(), flipped(training=False), flipped(shuffle=False, training=True)] == [True, False, True]


def chained(*functions):
    return lambda x: functools.reduce(lambda value, function: function(value), functions, x)


def lookup(**keywords):
    return layers.StringLookup(vocabulary=["a", "b"], **keywords)


def as_objects(text):
    return text.astype(object)


@pytest.mark.parametrize(
    ("name", "make", "fix"),
    [
        ("ids", lambda: layers.CategoryEncoding(3), "padding of 'ids'.*ClassLabel"),
        ("ids", lambda: chained(lambda x: x * 2, layers.CategoryEncoding(3)), "padding of 'ids'.*ClassLabel"),
        ("ids", lambda: chained(lambda x: x[:, :2], layers.CategoryEncoding(3)), "padding of 'ids'.*ClassLabel"),
        ("ids", lambda: chained(lambda x: x[:, :1], layers.CategoryEncoding(3)), None),
        ("ids", lambda: layers.IntegerLookup(vocabulary=[1], output_mode="multi_hot", mask_token=0), None),
        ("ids", lambda: layers.Normalization(mean=[0, 0, 0], variance=[1, 1, 1]), "'ids'"),
        (
            "marked",
            lambda: layers.IntegerLookup(vocabulary=[1], mask_token=-1, oov_token=-2, output_mode="count"),
            None,
        ),
        ("words", lambda: lookup(output_mode="multi_hot"), "padding of 'words'.*mask_token=''"),
        ("words", lambda: lookup(output_mode="count", mask_token=""), None),
        ("words", lambda: lookup(output_mode="one_hot"), "mask_token=''"),
        ("words", lambda: chained(np.strings.upper, as_objects, layers.Hashing(1000)), "mask_value=''"),
        ("words", lambda: layers.Hashing(9, mask_value="", output_mode="count"), "output_mode='int'"),
        ("words", lambda: keras.Sequential([lookup(), layers.CategoryEncoding(3)]), "padding of 'words'.*ClassLabel"),
    ],
)
def test_a_loaders_padding_reaches_no_layer_that_would_take_it_for_a_value(tmp_path, name, make, fix):
    file = write(tmp_path / "a", [{"words": [b"a"] * n, "ids": [1] * n, "marked": [1] * n} for n in (1, 3)])
    options = {"features": {"marked": Padded(value=-1)}, "inputs": name, "shuffle": False, "format": "numpy"}
    if fix:
        with pytest.raises(ValueError, match=fix):
            list(parsed_tfrecords(file, transform=make(), **options))
        return
    [alone, _], [together] = (parsed_tfrecords(file, transform=make(), batch_size=size, **options) for size in (1, 2))
    assert alone[0].tolist() == together[0].tolist()


@pytest.mark.parametrize("format", ["tf", "numpy"])
def test_padding_to_a_fixed_width_is_not_counted_as_a_value_unless_it_is_stated(tmp_path, format):
    file = write(tmp_path / "a", [{"ids": [1, 2, 2][:n], "words": [b"a", b"b", b"b"][:n]} for n in (2, 3)])

    def first_row(name, spec, transform):
        [batch] = parsed_tfrecords(file, {name: spec}, inputs=name, transform=transform, shuffle=False, format=format)
        return np.asarray(batch)[0].tolist()

    multi_hot = layers.CategoryEncoding(3)
    for transform in (multi_hot, lambda x: multi_hot(x[:, :3])):
        with pytest.raises(ValueError, match=r"padding of 'ids'.*ClassLabel.*add `value=0` to its `Padded`"):
            first_row("ids", Padded(4), transform)
    with pytest.raises(ValueError, match=r"padding of 'words'.*mask_token=''"):
        first_row("words", Padded(4), lookup(output_mode="count"))
    assert first_row("ids", Padded(4, value=0), multi_hot) == [1, 1, 1]
    assert first_row("ids", Padded(2, truncate=True), multi_hot) == [0, 1, 1]
    assert first_row("ids", Padded(4), lambda x: multi_hot(x[:, :1])) == [0, 1, 0]
    assert first_row("words", Padded(4), lookup(output_mode="count", mask_token="")) == [0, 1, 1]
    assert first_row("words", Padded(4), lookup()) == [1, 2, 0, 0]
    assert sum(first_row("words", Padded(4), layers.Hashing(9, mask_value="", output_mode="count"))[1:]) == 2
    with_a_mask_column = keras.Sequential([lookup(mask_token=""), layers.CategoryEncoding(4)])
    assert first_row("words", Padded(4), with_a_mask_column) == [1, 0, 1, 1]


def test_a_loader_may_replace_the_padding_of_a_fixed_width_before_it_pools(tmp_path):
    file, layer = write(tmp_path / "a", [{"ids": [1] * n} for n in (2, 1)]), layers.CategoryEncoding(3)
    options = {"inputs": "ids", "batch_size": 1, "shuffle": False, "format": "numpy"}
    loader = parsed_tfrecords(file, {"ids": Padded(2)}, transform=lambda x: layer(np.where(x, x, 2)), **options)
    assert np.concatenate(list(loader)).tolist() == [[0, 1, 0], [0, 1, 1]]


def test_a_loader_may_encode_a_vector_that_is_as_wide_as_its_lists(tmp_path):
    file, layer = write(tmp_path / "a", [{"ids": [1] * n, "pair": [0, 2]} for n in (1, 2)]), layers.CategoryEncoding(3)
    [batch] = parsed_tfrecords(file, transform=lambda x: x | {"pair": layer(x["pair"])}, format="numpy")
    assert batch["pair"].tolist() == [[1, 0, 1]] * 2


def test_a_loader_tells_the_layers_of_transform_from_those_of_augment(tmp_path):
    file = write(tmp_path / "a", [{"photo": png(np.zeros((4, 4, 3), "uint8")), "mask": png(np.zeros((4, 4), "uint8"))}])
    features, flip = {"photo": Image(4), "mask": Mask(like="photo")}, layers.RandomFlip()
    loader = functools.partial(parsed_tfrecords, file, features, inputs="photo", label="mask", format="numpy")
    for augment in (None, lambda batch, seed: batch):
        with pytest.raises(ValueError, match="changes images but not their labels"):
            list(loader(transform=flip, augment=augment))
    [(x, _)] = loader(augment=lambda batch, seed: (flip(batch[0]), batch[1]), transform=lambda x: x + 1)
    assert x.min() == 1


def test_a_loaders_transform_may_wait_for_another_loader(tmp_path):
    file = write(tmp_path / "a", [{"x": 1.0}] * 8)
    opened = functools.partial(parsed_tfrecords, file, inputs="x", batch_size=4, format="numpy")
    noisy = opened(transform=lambda x: 3 * x + next(iter(opened(transform=np.negative))))
    assert np.concatenate(list(noisy)).tolist() == [2] * 8


def test_a_loader_may_normalize_a_fixed_slice_of_a_list(tmp_path):
    file = write(tmp_path / "a", [{"x": [1.0, 2.0, 3.0, 9.0, 9.0][:length]} for length in (3, 4, 5)])
    norm = keras.layers.Normalization(mean=[1, 1, 1], variance=[1, 1, 1])
    [batch] = parsed_tfrecords(file, inputs="x", transform=lambda x: norm(x[:, :3]), format="numpy")
    np.testing.assert_allclose(batch, [[0, 1, 2]] * 3)
