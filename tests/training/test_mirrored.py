"""`MirroredStrategy` on two logical CPUs, and where their number matters, on four."""

import re
import zipfile

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Slide, distribute, ops, parsed_tfrecords, prepare_model
from keras_dsops.training import replicas
from tests.support import scores
from tests.support.devices import mirrored_on, use_logical_cpus
from tests.support.models import (
    Regressor,
    Seen,
    Words,
    assert_same_outcome,
    compiled,
    needs_newest_keras,
    outcome,
    reference,
    words,
)
from tests.support.predicting import assert_predicts_when_shared, tagger, write_tokens
from tests.support.records import shards
from tests.support.resuming import assert_own_optimizers_resume

DEVICES = use_logical_cpus(2)
STRATEGY = mirrored_on(DEVICES)
ON_FOUR = mirrored_on(use_logical_cpus(4))
on_two_and_four = pytest.mark.parametrize("strategy", [STRATEGY, ON_FOUR], ids=["2 replicas", "4 replicas"])
Dataset, SGD = tf.data.Dataset, keras.optimizers.SGD


def mirrored(note=None, prepare=True, strategy=STRATEGY, **keywords):
    with strategy.scope():
        model = compiled(Regressor(note), **keywords)
        return prepare_model(model) if prepare else model


@pytest.mark.parametrize(
    ("sizes", "compression", "options"),
    [
        ([101], "", {}),
        ([90, 8, 3], "", {"batch_size": 14}),
        ([90, 8, 3], "GZIP", {"index": False}),
        ([90, 8, 3], "", {"remainder": "pad"}),
    ],
)
@on_two_and_four
def test_equals_one_device(strategy, sizes, compression, options):
    files, seen = shards(sizes, [compression]), Seen()

    def data():
        keywords = {"label": "y", "batch_size": 20} | options
        return parsed_tfrecords(files, seed=0, **keywords), parsed_tfrecords(files, shuffle=False, **keywords)

    expected = outcome(reference(), *data())
    train, test = (distribute(dataset, strategy) for dataset in data())
    model = mirrored(seen.note, strategy=strategy)
    assert_same_outcome(outcome(model, train, test), expected)
    seen.take()
    model.fit(train, verbose=0)
    padding = (
        19 if "remainder" in options else max(strategy.num_replicas_in_sync - 101 % options.get("batch_size", 20), 0)
    )
    assert set(found := seen.take()) == set(range(101)) and len(found) == 101 + padding

    real = []
    for step in train:
        for x, _, *weight in strategy.experimental_local_results(step):
            assert len(x["id"])
            real += x["id"].numpy()[weight[0].numpy() > 0 if weight else ...].tolist()
    assert sorted(real) == list(range(101))


@pytest.mark.parametrize(
    ("strategy", "compiling", "fitting"),
    [
        (STRATEGY, {"steps_per_execution": 4}, {"class_weight": {0: 1, 1: 3}}),
        (STRATEGY, {"prepare": False}, {}),
        (tf.distribute.get_strategy(), {}, {}),
        (tf.distribute.OneDeviceStrategy("CPU:1"), {}, {}),
    ],
)
def test_other_ways_to_fit(strategy, compiling, fitting):
    files = shards([43])

    def data():
        return [parsed_tfrecords(files, label="y", batch_size=8, seed=0, shuffle=shuffle) for shuffle in (True, False)]

    train, test = (distribute(dataset, strategy) for dataset in data())
    found = outcome(mirrored(strategy=strategy, **compiling), train, test, **fitting)
    assert_same_outcome(found, outcome(reference(), *data(), **fitting))


class TestInsideKeras:
    """As if Keras had moved the code that the lookup knows. The last batch has one row, so it needs a padding row."""

    def data(self):
        files = shards([17])
        return [parsed_tfrecords(files, label="y", batch_size=8, seed=0, shuffle=shuffle) for shuffle in (True, False)]

    def distributed(self):
        return [distribute(dataset, STRATEGY) for dataset in self.data()]

    @pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 3}])
    def test_a_prepared_model_stays_exact(self, class_weight):
        def results(model, train, test):
            found = outcome(model, train, test, validation_data=test, class_weight=class_weight)
            return [*found, model.fit(x=train, validation_data=test, verbose=0).history["val_loss"]]

        assert_same_outcome(results(mirrored(), *self.distributed()), results(reference(), *self.data()))

    def test_an_uneven_batch_that_keras_would_split_itself_is_an_error_after_any_method(self):
        train = self.data()[0]
        mirrored(prepare=False).fit(train.take(2), verbose=0)
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"keras_dsops\.distribute"):
            mirrored(prepare=False).fit(train.prefetch(1), verbose=0)

    def test_validation_keeps_every_record_where_keras_splits_the_batches(self):
        dataset = parsed_tfrecords(shards([17]), label="y", batch_size=8, shuffle=False, remainder="drop")
        model, one = mirrored(prepare=False), reference()
        assert model.evaluate(dataset, verbose=0) == pytest.approx(one.evaluate(dataset, verbose=0), rel=1e-5)
        np.testing.assert_allclose(model.predict(dataset, verbose=0), one.predict(dataset, verbose=0), rtol=1e-5)

    def test_a_custom_loop_gets_plain_batches_even_inside_fit(self):
        train, sizes = self.distributed()[0], []

        def loop(_=None):
            sizes.append([len(STRATEGY.gather(y, 0)) for _, y, _ in train])

        assert isinstance(train, tf.distribute.DistributedDataset) and train.cardinality() == 3
        loop()
        mirrored().fit(train, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=loop)], verbose=0)
        assert sizes == [[8, 8, 2]] * 2


def test_a_method_of_the_users_own_can_loop_over_its_input():
    class Counting(Regressor):
        def evaluate(self, x, **keywords):
            return sum(len(STRATEGY.gather(y, 0)) for _, y in x), super().evaluate(x, **keywords)

    dataset = parsed_tfrecords(shards([11]), label="y", batch_size=8, shuffle=False)
    with STRATEGY.scope():
        model = prepare_model(compiled(Counting()))
    count, scores = model.evaluate(distribute(dataset, STRATEGY), verbose=0)
    assert count == 11 and scores == pytest.approx(reference().evaluate(dataset, verbose=0))


@on_two_and_four
@hypothesis.settings(max_examples=6)
@hypothesis.given(scores.cases(least_batch_size=4))
def test_scores_are_means_over_the_real_values(strategy, case):
    scores.assert_equal_to_numpy(case, strategy)


@pytest.mark.parametrize("masking", ["mask", "-1"])
def test_a_masked_loss_has_the_gradient_of_one_device(masking):
    case = scores.Case([9, 1, 1, 2, 7], masking=masking, batch_size=4)
    np.testing.assert_allclose(scores.trained(case, ON_FOUR), scores.trained(case), atol=1e-6)


def test_a_summed_loss_has_the_same_gradient():
    dataset, loss = (
        parsed_tfrecords(shards([7]), label="y", batch_size=4, shuffle=False),
        keras.losses.Huber(reduction="sum"),
    )
    one, two = compiled(Regressor(), loss), mirrored(loss=loss)
    one.fit(dataset, verbose=0)
    two.fit(distribute(dataset, STRATEGY), verbose=0)
    np.testing.assert_allclose(two.get_weights()[1], one.get_weights()[1], rtol=1e-4)


def test_a_prepared_model_weights_tensorflows_own_uneven_split():
    dataset = parsed_tfrecords(shards([9]), label="y", batch_size=4, shuffle=False).prefetch(1)
    one, two = reference(), mirrored()
    for model in (one, two):
        model.fit(dataset, verbose=0)
    assert_same_outcome(two.get_weights(), one.get_weights())


OPTIMIZERS = {
    "clipnorm": lambda: SGD(0.1, clipnorm=0.3),
    "global_clipnorm": lambda: SGD(0.1, global_clipnorm=0.3),
    "clipvalue": lambda: SGD(0.1, clipvalue=0.1),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(SGD(0.1, global_clipnorm=0.3)),
    "several": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(SGD(0.1, clipvalue=0.1), {".*embeddings": SGD(0.1)})
    ),
    "accumulation": lambda: keras.optimizers.AdamW(
        keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9),
        weight_decay=0.1,
        clipnorm=0.3,
        gradient_accumulation_steps=3,
        use_ema=True,
        ema_overwrite_frequency=2,
    ),
}


def embedder(optimizer, **keywords):
    """The embedding has a sparse gradient."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(6, 2, name="table"), keras.layers.Flatten(name="flat")]
    layers = [keras.Input([3], dtype="int64", name="tokens"), *layers, keras.layers.Dense(1, name="score")]
    return compiled(keras.Sequential(layers, name="embedder"), optimizer=optimizer, **keywords)


def tokens():
    random = np.random.default_rng(0)
    return Dataset.from_tensor_slices((random.integers(0, 6, (25, 3)), random.normal(0, 3, 25))).batch(8)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *(pytest.param(name, STRATEGY, marks=[needs_newest_keras] * (name == "several")) for name in OPTIMIZERS),
        ("global_clipnorm", ON_FOUR),
    ],
)
def test_the_optimizer_sees_the_gradient_of_the_whole_batch(name, strategy):
    one = embedder(OPTIMIZERS[name](), run_eagerly=True)
    with strategy.scope():
        several = embedder(OPTIMIZERS[name]())
    several.set_weights(one.get_weights())
    one.fit(tokens(), epochs=2, verbose=0)
    several.fit(distribute(tokens(), strategy), epochs=2, verbose=0)
    assert_same_outcome(several.get_weights(), one.get_weights())
    assert_same_outcome(*([v.numpy() for v in model.optimizer.variables] for model in (several, one)))


def test_clipping_leaves_the_optimizer_and_the_saved_file_as_they_were(tmp_path):
    def after_fit(dataset):
        with STRATEGY.scope():
            model = embedder(SGD(0.1, clipnorm=0.3, name="sgd"))
        model.fit(dataset, verbose=0)
        model.save(tmp_path / "model.keras")
        with zipfile.ZipFile(tmp_path / "model.keras") as saved:
            config = re.sub(rb'"shared_object_id": \d+', b"", saved.read("config.json"))
            return set(vars(model.optimizer)), config, saved.getinfo("model.weights.h5").file_size

    assert after_fit(distribute(tokens(), STRATEGY)) == after_fit(tokens().take(2))


def test_an_overflow_on_the_second_replica_skips_the_step():
    with STRATEGY.scope():
        model = compiled(Regressor(), optimizer=keras.optimizers.LossScaleOptimizer(SGD(0.1), initial_scale=8.0))
    batch = {"x": np.ones((2, 2), "float32")}, np.array([1, np.inf], "float32")
    model.fit(distribute(Dataset.from_tensors(batch), STRATEGY), verbose=0)
    assert model.optimizer.dynamic_scale.numpy() == 4 and np.allclose(model.get_weights()[0], 0.3)


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_the_advice_for_another_strategy_works(remainder):
    strategy, seen = tf.distribute.experimental.CentralStorageStrategy(DEVICES), Seen()
    dataset = parsed_tfrecords(shards([9]), label="y", batch_size=4, shuffle=False, remainder=remainder)
    with pytest.raises(TypeError, match=f'TPUStrategy.*straight to `fit`.*dense numeric.*remainder="{remainder}"'):
        distribute(dataset, strategy)
    mirrored(seen.note, prepare=False, strategy=strategy).fit(dataset, verbose=0)
    assert set(seen.take()) == set(range(9 if remainder == "pad" else 8))


@on_two_and_four
def test_batch_normalization_and_saving(tmp_path, strategy):
    dataset = parsed_tfrecords(shards([9]), inputs="x", label="y", batch_size=8)
    with strategy.scope():
        model = prepare_model(
            keras.Sequential([keras.Input([2]), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
        )
        model.compile("adam", "mse")
    model.fit(distribute(dataset, strategy).repeat(), steps_per_epoch=3, epochs=2, verbose=0)
    assert all(np.isfinite(weights).all() for weights in model.get_weights())
    model.save(tmp_path / "model.keras")
    assert b"dsops" not in (tmp_path / "model.keras").read_bytes()
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(np.ones((2, 2)), verbose=0), model.predict(np.ones((2, 2)), verbose=0))


def test_strings_ragged_and_sparse():
    with STRATEGY.scope():
        model = prepare_model(compiled(Words()))
    model.fit(distribute(words(), STRATEGY), verbose=0)
    kernel, bias = model.get_weights()
    np.testing.assert_allclose(
        model.predict(distribute(words(), STRATEGY), verbose=0)[:, 0], np.arange(9) * kernel.sum() + bias, atol=1e-4
    )


def test_straight_to_fit_is_exact_or_points_to_distribute():
    seen = Seen()
    mirrored(seen.note, prepare=False).fit(parsed_tfrecords(shards([20, 2]), label="y", batch_size=8), verbose=0)
    assert sorted(seen.take()) == list(range(22))
    for dataset in (parsed_tfrecords(shards([21]), label="y"), words()):
        with pytest.raises(ValueError, match=r"keras_dsops\.distribute"):
            mirrored(prepare=False).fit(dataset, verbose=0)


def test_fit_runs_on_the_multi_device_ops(monkeypatch):
    used, step = [], replicas.MultiDeviceIterator.__next__
    monkeypatch.setattr(replicas.MultiDeviceIterator, "__next__", lambda self: used.append(self) or step(self))
    mirrored().fit(distribute(parsed_tfrecords(shards([8]), label="y", batch_size=4), STRATEGY), verbose=0)
    found = {op for dataset in used[0]._shard_datasets for op in used_ops(dataset)}
    assert len(used) == 2 and {"MultiDeviceIteratorFromStringHandle", "MultiDeviceIteratorGetNextFromShard"} <= found


def used_ops(dataset):
    while dataset._inputs():
        [dataset] = dataset._inputs()
    _, function = dataset._keep
    return {node.op for inner in function.graph.as_graph_def().library.function for node in inner.node_def}


class TestStockFaults:
    """When one of these fails, Keras has mended a fault and its workaround can go."""

    def data(self, rows):
        return Dataset.from_tensor_slices(({"x": np.arange(rows * 2.0).reshape(-1, 2)}, np.ones(rows)))

    def test_an_uneven_first_batch_or_strings_crash_the_build(self):
        for dataset in (self.data(3).batch(3), self.data(4).map(lambda x, y: (x | {"word": "a"}, y)).batch(4)):
            with pytest.raises((tf.errors.OpError, TypeError, ValueError)):
                mirrored(prepare=False).fit(dataset, verbose=0)
            assert np.isfinite(mirrored().fit(dataset, verbose=0).history["loss"][0])

    def test_steps_per_execution_fails(self):
        with pytest.raises(tf.errors.InvalidArgumentError):
            mirrored(prepare=False, steps_per_execution=2).fit(self.data(8).batch(2), verbose=0)

    def test_an_overflow_on_the_second_replica_reaches_the_weights(self):
        with STRATEGY.scope():
            model = compiled(Regressor(), optimizer=keras.optimizers.LossScaleOptimizer(SGD(0.1)))
        model.fit({"x": np.ones((2, 2))}, np.array([1, np.inf]), shuffle=False, verbose=0)
        assert not np.isfinite(model.get_weights()[0]).any()

    def test_moving_statistics_drift_apart(self):
        with STRATEGY.scope():
            model = compiled(keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)]))
        model.fit(self.data(4).map(lambda x, y: (x["x"], y)).batch(4), verbose=0)
        assert len(set(model.predict(np.ones((2, 2)), verbose=0)[:, 0])) == 2

    def test_each_replica_clips_its_own_gradient(self):
        one = reference(optimizer=SGD(0.1, clipnorm=0.01))
        with STRATEGY.scope():
            two = compiled(Regressor(), optimizer=SGD(0.1, clipnorm=0.01))
        for model in (one, two):
            model.fit(self.data(4).batch(4), verbose=0)
        assert np.abs(one.get_weights()[0] - two.get_weights()[0]).max() > 1e-4

    def test_gradient_accumulation_fails(self):
        with STRATEGY.scope():
            model = compiled(Regressor(), optimizer=SGD(gradient_accumulation_steps=2))
        with pytest.raises(RuntimeError, match="merge_call"):
            model.fit(self.data(4).batch(4), verbose=0)

    def test_an_uneven_last_batch_changes_the_gradient(self):
        one, two = reference(), mirrored(prepare=False)
        for model in (one, two):
            model.fit(self.data(7).batch(4), verbose=0)
        assert np.abs(one.get_weights()[0] - two.get_weights()[0]).max() > 1e-4


def test_no_reader_starts_the_tuner_whose_sleep_would_hold_up_its_end():
    readers = ops.MultiDeviceIterator(Dataset.range(4), DEVICES)._shard_datasets
    assert [dataset.options().autotune.enabled for dataset in readers] == [False, False]


def test_moving_statistics_of_several_dtypes():
    with STRATEGY.scope():
        options = {"momentum": 0.0, "center": False, "scale": False}
        layers = [keras.layers.BatchNormalization(dtype=dtype, **options) for dtype in ("float32", "bfloat16")]
        model = compiled(keras.Sequential([keras.Input([1]), *layers, keras.layers.Dense(1)]))
    rows = np.array([[0], [2], [7]], "float32")
    model.fit(distribute(Dataset.from_tensor_slices((rows, rows)).batch(3), STRATEGY), verbose=0)
    assert layers[0].moving_mean.numpy() == pytest.approx([3])


@pytest.mark.parametrize("in_a_function", [False, True])
def test_a_position_outlasts_a_peek(in_a_function):
    dataset = parsed_tfrecords(shards([40]), label="y", batch_size=8)
    shared = distribute(dataset, STRATEGY)

    def steps():
        count = 0
        for _ in shared:
            count += 1
        return count

    dataset.set_position(dataset.get_position() | {"step": 3})
    assert next(iter(shared)) and list(shared.take(1)) and next(iter(shared.repeat()))
    count = tf.function(steps) if in_a_function else steps
    assert [count(), count()] == [2, 5]


def test_stretches_and_record_transform():
    def function(record, seed, training):
        noise = tf.random.stateless_uniform([], seed) if training else 0.0
        return {"x": record["series"][:2] + noise, "y": record["series"][2]}

    files = shards([9, 4], make=lambda n: {"series": [n / 9 + place / 7 for place in range(3 + n % 4)]})
    options = {"record_transform": function, "batching": Slide("series", 3), "label": "y", "batch_size": 8, "seed": 0}

    def data():
        return [parsed_tfrecords(files, shuffle=shuffle, **options) for shuffle in (True, False)]

    found = outcome(mirrored(), *(distribute(each, STRATEGY) for each in data()))
    assert_same_outcome(found, outcome(compiled(Regressor()), *data()))


def test_predictions_keep_their_ids_and_lose_their_padding(tmp_path):
    with ON_FOUR.scope():
        model = tagger()
    files = write_tokens(tmp_path / "data")
    assert_predicts_when_shared(files, lambda dataset: distribute(dataset, ON_FOUR), model, tmp_path / "a.parquet")


@needs_newest_keras  # Stock Keras 3.13 cannot build an optimizer inside a mirrored step.
@pytest.mark.parametrize("holding", ["attributes", "a list"])
def test_optimizers_that_a_step_builds_resume(tmp_path, holding):
    assert_own_optimizers_resume(shards([30, 13]), tmp_path, holding, STRATEGY)
