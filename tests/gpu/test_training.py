"""Training on several devices gives the results of one."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import distribute, parsed_tfrecords
from keras_dsops.callbacks import InputMonitor, Resume
from tests.support.models import Regressor, Words, assert_same_outcome, compiled, outcome, reference, words
from tests.support.records import numbered_row, write_shards

# A GPU adds numbers up in no fixed order.
assert_close = functools.partial(assert_same_outcome, rtol=2e-4, atol=2e-5)


@pytest.fixture
def data(tmp_path):
    """Gives training and test data. The last batch has one row, so the other replicas get padding rows."""
    files = write_shards(tmp_path / "data", [30, 11])
    return lambda **options: [
        parsed_tfrecords(files, label="y", batch_size=8, seed=0, shuffle=shuffle, **options)
        for shuffle in (True, False)
    ]


def shared(datasets, strategy):
    return [distribute(dataset, strategy) for dataset in datasets]


@pytest.mark.parametrize("name", ["mirrored", "one device", "default"])
def test_fit_evaluate_and_predict(data, devices, strategy, name):
    others = {"one device": tf.distribute.OneDeviceStrategy(devices[-1]), "default": tf.distribute.get_strategy()}
    strategy = others.get(name, strategy)
    with strategy.scope():
        model = compiled(Regressor(), jit_compile=name == "default")
    assert_close(outcome(model, *shared(data(), strategy)), outcome(reference(), *data()))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.1),
        lambda: keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(0.1, clipnorm=0.1, gradient_accumulation_steps=2)
        ),
    ],
    ids=["global_clipnorm", "clipnorm with loss scaling and accumulation"],
)
def test_clipping(data, strategy, optimizer):
    with strategy.scope():
        model = compiled(Regressor(), optimizer=optimizer())
    expected = outcome(reference(optimizer=optimizer()), *data())
    assert_close(outcome(model, *shared(data(), strategy)), expected)


def test_strings_ragged_and_sparse(strategy):
    with strategy.scope():
        model = compiled(Words())
    assert_close(outcome(model, *shared([words(), words()], strategy)), outcome(compiled(Words()), words(), words()))


def test_batch_normalization_is_the_same_on_every_replica(data, strategy):
    with strategy.scope():
        model = compiled(keras.Sequential([keras.Input([2]), keras.layers.BatchNormalization(), keras.layers.Dense(1)]))
    model.fit(distribute(data(inputs="x")[0], strategy), verbose=0)
    for variable in model.non_trainable_variables:
        first, *others = (copy.numpy() for copy in strategy.experimental_local_results(variable.value))
        assert np.isfinite(first).all()
        assert_close(others, [first] * len(others))


def test_resume(tmp_path, data, strategy):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if self.model.optimizer.iterations.numpy() == 8:
                raise InterruptedError

    def train(directory, *callbacks):
        with strategy.scope():
            model = compiled(Regressor(), optimizer=keras.optimizers.Adam(0.01))
        dataset = distribute(data()[0], strategy)
        callbacks = [Resume(tmp_path / directory, dataset, save_freq=1), *callbacks]
        loss = model.fit(dataset, epochs=2, callbacks=callbacks, verbose=0).history["loss"][-1]
        return [*model.get_weights(), loss]

    with pytest.raises(InterruptedError):
        train("crashed", Crash())
    assert_close(train("crashed", keras.callbacks.LambdaCallback(on_epoch_begin=is_second_epoch)), train("whole"))


def is_second_epoch(epoch, logs):
    assert epoch == 1


def test_input_monitor(data, strategy):
    with strategy.scope():
        model = compiled(Regressor())
    one = reference()
    for fitted, dataset in [(model, distribute(data()[0], strategy)), (one, data()[0])]:
        history = fitted.fit(dataset, epochs=2, callbacks=[InputMonitor(verbose=False)], verbose=0).history
        assert [0 <= share <= 1 for share in history["input_wait"]] == [True, True]
    assert_close(model.get_weights(), one.get_weights())


@pytest.mark.filterwarnings("ignore:XLA")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_an_unused_string_column_with_automatic_xla(tmp_path, devices, is_distributed):
    files = write_shards(tmp_path, [20], make=lambda number: numbered_row(number) | {"note": b"unused"})

    def data(**options):
        return [parsed_tfrecords(files, label="y", batch_size=8, shuffle=False, **options)] * 2

    # Without a GPU, "auto" means no XLA.
    model = compiled(Regressor(), jit_compile="auto" if devices[0].startswith("GPU") else True)
    given = shared(data(), tf.distribute.get_strategy()) if is_distributed else data()
    assert_close(outcome(model, *given), outcome(reference(), *data(inputs={"x": "x"})))


@pytest.mark.parametrize("scope", ["device", "strategy"])
def test_a_transform_with_variables_on_a_device(data, devices, strategy, scope):
    with tf.device(devices[-1]) if scope == "device" else strategy.scope():
        layer = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(0.5))
        layer.build([None, 2])
    assert not layer.kernel.value.device.endswith("CPU:0")
    with strategy.scope():
        model = compiled(Regressor())
    found = outcome(model, *shared(data(transform=lambda x: {"x": layer(x["x"])}), strategy))
    halves = data(transform=lambda x: {"x": x["x"] @ np.full([2, 2], 0.5, "float32")})
    assert_close(found, outcome(reference(), *halves))
