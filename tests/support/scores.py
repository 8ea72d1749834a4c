"""A tagger that honours masks, data for it in every form, and its loss and metrics as NumPy has them."""

import contextlib
import dataclasses
import pathlib
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from keras_dsops import Bucket, Pack, Padded, distribute, export, parsed_tfrecords
from tests.support.records import example, write

TABLE = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
MASKINGS = ["mask", "-1", "-1, ignored", "weights of tokens", "weights of records", "next"]


@dataclasses.dataclass
class Case:
    lengths: list[int]
    masking: str = "mask"
    batch_size: int = 2
    batching: str | None = None
    remainder: str = "keep"
    reduction: str = "sum_over_batch_size"
    shuffle: bool | None = None
    format: str = "tf"

    def rows(self):
        random = np.random.default_rng(len(self.lengths))
        return [
            {
                "tokens": random.integers(1, 3, length).tolist(),
                "tags": random.integers(0, 3, length).tolist(),
                "each": random.uniform(0.5, 2, length).astype("float32").tolist(),
                "weight": float(number % 3 + (self.batching == "pack")),  # Under `Pack`, 0 would be a mask.
            }
            for number, length in enumerate(self.lengths)
        ]

    def file(self):
        rows = ({name: value for name, value in row.items() if value != []} for row in self.rows())
        return write(pathlib.Path(tempfile.mkdtemp(), "data"), rows)

    def dataset(self):
        label, weight, padding = {
            "mask": ("tags", "tags:mask", None),
            "weights of tokens": ("tags", "each", None),
            "weights of records": ("tags", "weight", -1),
            "next": ("tokens:next", "tokens:has_next", None),
        }.get(self.masking, ("tags", None, -1))
        lists = {"tokens": Padded(), "tags": Padded(value=padding), "each": Padded()}
        return parsed_tfrecords(
            self.file(),
            lists,
            **{"inputs": "tokens", "label": label, "sample_weight": weight, "shuffle": self.shuffle, "seed": 0},
            batching={"bucket": Bucket("tokens", widths=2), "pack": Pack("tokens", 9)}.get(self.batching),
            batch_size=self.batch_size,
            remainder=self.remainder,
            format=self.format,
            training=False if self.remainder == "drop" else None,  # In a plain loop it could leave nothing.
        )

    def model(self, learning_rate=0.0, mask_zero=False):
        layer = keras.layers.Embedding(6, 3, keras.initializers.Constant(TABLE), mask_zero=mask_zero)
        model = keras.Sequential([keras.Input((None,), dtype="int32"), layer])
        ignored = -1 if self.masking == "-1, ignored" else None
        model.compile(
            keras.optimizers.SGD(learning_rate),
            keras.losses.SparseCategoricalCrossentropy(True, ignore_class=ignored, reduction=self.reduction),
            metrics=["sparse_categorical_accuracy", keras.metrics.IoU(3, [1], sparse_y_pred=False)],
            weighted_metrics=[keras.metrics.SparseCategoricalCrossentropy(from_logits=True)],
            jit_compile=False,
        )
        return model

    def expected(self):
        """The loss, the accuracy, the IoU of class 1, and the weighted cross-entropy."""
        rows, is_next = self.rows(), self.masking == "next"
        tokens = np.concatenate([row["tokens"][: -1 if is_next else None] for row in rows]).astype(int)
        tags = np.concatenate([row["tokens"][1:] if is_next else row["tags"] for row in rows]).astype(int)
        weights = {
            "weights of tokens": np.concatenate([row["each"] for row in rows]),
            "weights of records": np.repeat([row["weight"] for row in rows], self.lengths),
        }.get(self.masking, np.ones(len(tags)))
        logits = TABLE[tokens].astype(float)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(tags)), tags]
        weighted, predicted = losses @ weights / max(weights.sum(), 1e-9), logits.argmax(1)
        overlap = np.sum((predicted == 1) & (tags == 1)) / max(np.sum((predicted == 1) | (tags == 1)), 1)
        loss = weighted if self.reduction == "mean_with_sample_weight" else losses @ weights / len(tags)
        return [loss, np.mean(predicted == tags), overlap, weighted]


def cases(least_batch_size=1):
    return st.builds(
        Case,
        lengths=st.lists(st.integers(0, 9), max_size=7).map(lambda lengths: [2, *lengths, 5]),
        masking=st.sampled_from(MASKINGS),
        batch_size=st.integers(least_batch_size, 6),
        batching=st.sampled_from([None, "bucket", "pack"]),
        remainder=st.sampled_from(["keep", "drop", "pad"]),
        reduction=st.sampled_from(["sum_over_batch_size", "mean_with_sample_weight"]),
        shuffle=st.sampled_from([None, False]),
    )


def _set_up(case, strategy, learning_rate=0.0):
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = case.model(learning_rate)
    return model, distribute(case.dataset(), strategy) if strategy else case.dataset()


def assert_equal_to_numpy(case, strategy=None, in_fit_too=False):
    model, dataset = _set_up(case, strategy)
    expected = pytest.approx(case.expected(), rel=1e-4, abs=1e-6)
    assert list(map(float, model.evaluate(dataset, verbose=0))) == expected
    if in_fit_too:
        history = model.fit(dataset, verbose=0).history
        names = ["loss", "sparse_categorical_accuracy", next(name for name in history if "io_u" in name)]
        assert [history[name][0] for name in [*names, "sparse_categorical_crossentropy"]] == expected


class InnerMean(keras.Metric):
    def __init__(self):
        super().__init__(name="inner")
        self.mean = keras.metrics.Mean()

    def update_state(self, y, logits, sample_weight=None):
        self.mean.update_state(keras.losses.sparse_categorical_crossentropy(y, logits, True), sample_weight)

    def result(self):
        return self.mean.result()


def assert_own_scores_equal_numpy():
    """In the logs of `fit`. The second batch is one value wide."""
    case = Case([2, 9, 1, 1, 3])
    loss, accuracy, *_ = case.expected()

    def of_values(y, logits):
        return keras.losses.sparse_categorical_crossentropy(y, logits, True)

    def of_the_batch(y, logits):
        is_real = keras.ops.cast(y < 3, "float32")
        return keras.ops.sum(of_values(y * is_real, logits) * is_real) / keras.ops.sum(is_real)

    def logs(padding, mask_zero, function, metrics, label_transform=None, sample_weight=None):
        options = {"label_transform": label_transform, "sample_weight": sample_weight, "shuffle": False}
        features = {"tags": Padded(value=padding)}
        dataset = parsed_tfrecords(case.file(), features, inputs="tokens", label="tags", batch_size=2, **options)
        (model := case.model(mask_zero=mask_zero)).compile(keras.optimizers.SGD(0.0), function, metrics=metrics)
        return [value for _, [value] in sorted(model.fit(dataset, verbose=0).history.items())]

    assert logs(-1, False, of_values, [of_values]) == pytest.approx([loss] * 2, rel=1e-5)
    assert logs(0, True, of_values, ["accuracy", InnerMean()]) == pytest.approx([accuracy, loss, loss], rel=1e-5)
    assert logs(7, True, of_the_batch, []) == pytest.approx([loss], rel=1e-5)
    scorers = keras.losses.CategoricalCrossentropy(True), [keras.metrics.F1Score("micro")]
    found = logs(-1, False, *scorers, lambda y: tf.one_hot(y, 3), "tags:mask")
    assert found == pytest.approx([accuracy, loss], rel=1e-5)


def trained(case, strategy=None):
    model, dataset = _set_up(case, strategy, 0.5)
    model.fit(dataset, verbose=0)
    return model.get_weights()[0]


def served_cases():
    lengths = st.lists(st.integers(0, 9), min_size=2, max_size=4).map(lambda lengths: [0, *lengths])
    return st.tuples(lengths, st.sampled_from([None, Bucket("words", widths=[4, 9]), Pack("words", 9)]), st.booleans())


def assert_served_alone_as_in_a_batch(lengths, batching, has_mask_input):
    """A mean over the real words, which are looked up in `transform`."""
    directory, random = pathlib.Path(tempfile.mkdtemp()), np.random.default_rng(0)
    words = [random.choice([b"a", b"b", b"rare"], length).tolist() for length in lengths]
    file = write(directory / "data", [{"words": each} for each in ([b"a"], [b"a", b"b"])])
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], mask_token=None if has_mask_input else "")

    def looked_up(x):
        ids = lookup(x["words"])
        return {"ids": tf.cast(ids, "int32"), "mask": tf.cast(x["mask"] if has_mask_input else ids > 0, "float32")}

    inputs = {"words": "words", "mask": "words:mask"} if has_mask_input else {"words": "words"}
    dataset = parsed_tfrecords(file, inputs=inputs, transform=looked_up, batching=batching)
    x = dataset.keras_inputs()
    vectors = keras.layers.Embedding(6, 3, embeddings_initializer=keras.initializers.Constant(TABLE))(x["ids"])
    total = keras.ops.sum(vectors * x["mask"][:, :, None], 1) / keras.ops.maximum(keras.ops.sum(x["mask"], 1, True), 1)
    export(keras.Model(x, total), directory / "served", dataset)
    served, requests = tf.saved_model.load(directory / "served"), [example({"words": each or None}) for each in words]
    together = served.serve(requests).numpy()
    np.testing.assert_allclose(np.concatenate([served.serve([each]) for each in requests]), together, atol=1e-6)
    ids = [lookup(tf.constant(each, tf.string)) for each in words]
    expected = [TABLE[np.asarray(keras.ops.convert_to_numpy(each), int)].sum(0) / max(len(each), 1) for each in ids]
    np.testing.assert_allclose(together, expected, atol=1e-6)


def batches_of_fit(dataset, **keywords):
    """The sum of `x`, weighted by its place in the batch, for each step. It shows the batches on any backend."""

    def fingerprint(_, x):
        return keras.ops.sum(x[:, 0] * keras.ops.cumsum(keras.ops.ones_like(x[:, 0])))

    class Last(keras.metrics.Sum):
        def update_state(self, y, x, sample_weight=None):
            self.total.assign(fingerprint(y, x))

    model, found = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")]), []
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[Last(name="last")])
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: found.append(float(logs["last"])))
    model.fit(dataset, callbacks=[note], verbose=0, **keywords)
    return found


def batches_of_a_loop(dataset, epochs):
    return [float(x[:, 0] @ np.arange(1, len(x) + 1)) for _ in range(epochs) for x, _ in dataset.as_numpy_iterator()]


def assert_fit_gets_the_batches_of_a_plain_loop(files):
    """Those do not depend on the backend. A position is where `fit` starts."""
    options = {"inputs": ["id"], "label": "y", "batch_size": 8, "seed": 3, "transform": lambda x: tf.cast(x, "float32")}
    given, twin = (parsed_tfrecords(files, **options) for _ in range(2))
    expected = batches_of_a_loop(twin, 4)
    assert batches_of_fit(given, epochs=2) == expected[:12]
    given.set_position(twin.get_position() | {"epoch": 2, "step": 4})
    assert batches_of_fit(given, epochs=2) == expected[16:]
