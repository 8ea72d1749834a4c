"""A reported loss or metric is the mean over the real values of all the data."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import ClassLabel, Padded, parsed_tfrecords
from tests.support import scores
from tests.support.records import sequence_example, shards, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LISTS = [[0.2], [0.9, 0.1, 0.6, 0.7], [0.4, 0.8]]
LABELS = [[1.0], [1.0, 0.0, 0.0, 1.0], [0.0, 0.0]]


@hypothesis.settings(max_examples=30)
@hypothesis.given(scores.cases())
def test_scores_equal_numpy(case):
    scores.assert_equal_to_numpy(case)


@pytest.mark.parametrize("masking", scores.MASKINGS)
def test_the_logs_of_fit_do_too(masking):
    scores.assert_equal_to_numpy(scores.Case([3, 0, 9, 1, 2], masking, remainder="pad"), in_fit_too=True)


@hypothesis.settings(max_examples=6)
@hypothesis.given(scores.served_cases())
def test_a_served_record_gets_one_answer_alone_and_in_a_batch(case):
    scores.assert_served_alone_as_in_a_batch(*case)


def test_fit_gets_the_batches_of_a_plain_loop():
    scores.assert_fit_gets_the_batches_of_a_plain_loop(shards([30, 13]))


def echo(loss="mse", **options):
    model = keras.Sequential([keras.layers.Identity()])
    model.compile("sgd", loss, run_eagerly=True, **options)
    return model


@pytest.fixture
def lists(tmp_path):
    file = write(tmp_path / "a", [{"x": x, "y": y, "one": sum(x)} for x, y in zip(LISTS, LABELS, strict=True)])
    return lambda size=3, **options: parsed_tfrecords(
        file, **{"inputs": "x", "label": "y", "sample_weight": "y:mask", "batch_size": size} | options
    )


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy", "huber"])
def test_losses_and_metrics_of_single_values_on_a_list_of_floats(lists, loss):
    def model():
        kinds = ["AUC", "Precision", "RootMeanSquaredError", "MeanAbsoluteError", "BinaryAccuracy", "R2Score"]
        return echo(
            loss, metrics=[*(getattr(keras.metrics, kind)() for kind in kinds), keras.metrics.F1Score("micro", 0.5)]
        )

    flat = [np.float32(np.concatenate(each))[:, None] for each in (LISTS, LABELS)]
    expected = pytest.approx(list(map(float, model().evaluate(*flat, verbose=0))), rel=1e-5)
    for dataset in (lists(1), lists(2), lists(features={"y": Padded(value=np.nan)}, sample_weight=None)):
        assert list(map(float, model().evaluate(dataset, verbose=0))) == expected


def test_a_score_that_mixes_the_padding_in_is_refused(lists):
    def whole(y, predicted):
        is_real = keras.ops.cast(y >= 0, "float32")
        return keras.ops.sum(keras.ops.abs(y - predicted) * is_real) / keras.ops.sum(is_real)

    for model in (echo("categorical_crossentropy"), echo(whole), echo(metrics=["cosine_similarity"])):
        with pytest.raises(ValueError, match=r"cannot follow a mask.*Padded\(value=-1\)"):
            model.evaluate(lists(), verbose=0)
    chosen = lists(2, features={"y": Padded(value=-1)}, sample_weight=None)
    expected = np.abs(np.concatenate(LISTS) - np.concatenate(LABELS)).mean()
    assert echo(whole, metrics=[whole]).evaluate(chosen, verbose=0) == pytest.approx([expected] * 2)


def test_each_output_has_its_own_mean_and_the_total_is_their_sum(lists):
    inputs = {"x": keras.Input((None,), name="x"), "one": keras.Input((), name="one")}
    scale = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(3)
    )
    model = keras.Model(inputs, {"y": inputs["x"] * 1, "one": scale(inputs["one"][:, None]) + 2})
    model.compile("sgd", {"y": "mae", "one": "mse"}, loss_weights={"y": 10.0, "one": 0.5})
    selectors = {"inputs": {"x": "x", "one": "one"}, "label": {"y": "y", "one": "one"}, "sample_weight": None}
    of_lists = np.abs(np.concatenate(LISTS) - np.concatenate(LABELS)).mean()
    for size in (1, 2):
        found = model.evaluate(lists(size, features={"y": Padded(value=-1)}, **selectors), verbose=0, return_dict=True)
        assert found == pytest.approx({"y_loss": of_lists, "one_loss": 4, "loss": 10 * of_lists + 0.5 * 4 + 3})


def test_other_input_is_scored_as_keras_scores_it(lists):
    arrays = {"x": np.float32([[[1], [2]]] * 2), "y": np.zeros((2, 2, 1)), "sample_weight": np.float32([[1, 0]] * 2)}
    model = keras.Sequential([keras.layers.Identity(), keras.layers.PReLU(shared_axes=[1])])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
    expected = model.evaluate(**arrays, verbose=0)
    with_axis = lists().map(lambda x, y, w: (x[..., None], y, w))
    history = model.fit(**arrays, batch_size=1, validation_data=with_axis, epochs=2, verbose=0).history
    assert expected == [0.5, 1.5] == model.evaluate(**arrays, verbose=0) and history["loss"] == [0.5] * 2
    assert history["val_mae"] == pytest.approx([np.abs(np.concatenate(LISTS) - np.concatenate(LABELS)).mean()] * 2)


def test_steps_of_the_users_own_and_a_mask_from_a_map(lists):
    class Doubling(keras.Sequential):
        def test_step(self, data):
            x, y, weight = data
            self.metrics[0].update_state(2 * self.compute_loss(x, y, self(x), weight))
            return self.compute_metrics(x, y, self(x), weight)

    (model := Doubling([keras.layers.Identity()])).compile("sgd", "mae")
    masked = lists(2, sample_weight=None).map(lambda x, y: (x, y, x > 0))
    assert model.evaluate(masked, verbose=0) == pytest.approx(2 * echo("mae").evaluate(lists(1), verbose=0))


def test_the_mask_of_a_model_and_a_list_of_classes():
    case = scores.Case([2, 9, 1, 1])
    file = case.file()
    for tags, mask_zero in ((Padded(value=0), True), (ClassLabel(range(3)), False)):
        model = case.model(mask_zero=mask_zero)
        dataset = parsed_tfrecords(file, {"tags": tags}, inputs="tokens", label="tags", batch_size=2)
        assert list(map(float, model.evaluate(dataset, verbose=0))) == pytest.approx(case.expected(), rel=1e-5)
    with pytest.raises(ValueError, match="`class_weight` needs one class a record"):
        model.fit(dataset, class_weight={0: 2}, verbose=0)


def test_a_records_weight_applies_to_its_row_of_fixed_length(tmp_path):
    file = write(tmp_path / "a", [{"x": [1, 1], "y": [n, n], "w": float(n)} for n in range(2)])
    dataset = parsed_tfrecords(file, inputs="x", label="y", sample_weight="w", shuffle=False)
    losses = -np.log(keras.ops.softmax(scores.TABLE[1]))
    assert scores.Case([]).model().evaluate(dataset, verbose=0)[0] == pytest.approx(losses[1] / 2)


@pytest.mark.parametrize("spec", [Padded(), Padded((3, 4))], ids=["any size", "one size"])
def test_the_values_within_the_steps_of_a_feature_list(tmp_path, spec):
    steps = [[[1.0], [2.0, 3.0]], [[4.0, 5.0, 6.0]]]
    file = write(tmp_path / "a", [sequence_example({}, {"y": each}) for each in steps])
    dataset = parsed_tfrecords(file, {"y": spec}, inputs="y", label="y", sample_weight="y:mask", shuffle=False)
    [(_, y, mask)] = dataset
    assert y.shape == ((2, 3, 4) if spec.length else (2, 2, 3)) and np.array_equal(mask, y > 0)
    zeros = keras.Sequential([keras.layers.Lambda(lambda x: x * 0)])
    zeros.compile("sgd", "mae")
    assert zeros.evaluate(dataset, verbose=0) == pytest.approx(3.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="A step of feature `y` has 3 values, but may have 2"):
        list(parsed_tfrecords(file, {"y": Padded((3, 2))}))
