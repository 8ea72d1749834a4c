"""Small KerasHub and KerasRS models, trained from records. `make test-oldest` installs both."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_dsops import Boxes, ClassLabel, Image, Padded, parsed_tfrecords
from tests.support.records import write

REASON = "KerasHub and KerasRS are installed only beside the oldest Keras"
keras_hub = pytest.importorskip("keras_hub", reason=REASON)
keras_rs = pytest.importorskip("keras_rs", reason=REASON)


def test_a_text_classifier(tmp_path):
    keras.utils.set_random_seed(0)
    rows = [
        {"text": b"the film was " + b"very " * (n % 3) + word, "mood": word}
        for n in range(8)
        for word in (b"good", b"bad")
    ]
    file, features = write(tmp_path / "a", rows), {"mood": ClassLabel()}
    train, test = parsed_tfrecords(
        file, features, inputs="text", label="mood", batch_size=4, validation_split=0.25, subset="both"
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "very", "good", "bad"]
    backbone = keras_hub.models.BertBackbone(len(words), 1, 2, 16, 16, dropout=0, max_sequence_length=8)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(keras_hub.models.BertTokenizer(words), 8)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    history = model.fit(train, validation_data=test, epochs=15, verbose=0).history
    assert history["val_sparse_categorical_accuracy"][-1] == 1
    assert model.predict(test, verbose=0).argmax(1).tolist() == test.column("mood").tolist()
    with pytest.raises(ValueError, match="shuffle=False"):
        model.predict(train, verbose=0)


def test_a_detector(tmp_path):
    def row(number):
        pixels, count = np.zeros((64, 64, 3), np.uint8), 1 + number % 2
        pixels[:32, : 32 * count] = 255
        sides = {"xmin": [0.0, 0.5], "xmax": [0.5, 1.0], "ymin": [0.0, 0.0], "ymax": [0.5, 0.5], "kind": [b"a", b"b"]}
        return {"image": tf.io.encode_png(pixels).numpy()} | {f"box/{key}": each[:count] for key, each in sides.items()}

    keras.utils.set_random_seed(0)
    features = {
        "image": Image(64, dtype="float32"),
        "boxes": Boxes("box", like="image", labels="box/kind", format="yxyx", max_boxes=3),
    }
    file = write(tmp_path / "a", map(row, range(4)))
    train = parsed_tfrecords(file, features, inputs="image", label="boxes", transform=lambda x: x / 255)
    encoder = keras_hub.models.ResNetBackbone([64], [3], [64, 8, 8], [1, 1, 1], [1, 2, 2], "basic_block")
    backbone = keras_hub.models.RetinaNetBackbone(encoder, 3, 4, use_p5=True, image_shape=(64, 64, 3))
    model = keras_hub.models.RetinaNetObjectDetector(backbone, 2, bounding_box_format="yxyx")
    model.compile(keras.optimizers.Adam(1e-4), jit_compile=False)
    losses = model.fit(train, epochs=4, verbose=0).history["loss"]
    assert np.isfinite(losses).all() and losses[-1] < losses[0]


@pytest.mark.parametrize("options", [{"sample_weight": "grade:mask"}, {"features": {"grade": Padded(value=-1)}}])
def test_a_ranker(tmp_path, options):
    random = np.random.default_rng(0)
    grades = [random.permutation(length).astype("float32") for length in (2, 7, 3, 4, 2, 6)]
    file = write(tmp_path / "a", [{"item": np.int64(each + 1), "grade": each} for each in grades])

    def opened(batch_size):
        return parsed_tfrecords(file, inputs="item", label="grade", batch_size=batch_size, **options)

    scores = keras.initializers.Constant(random.normal(size=(8, 1)))
    model = keras.Sequential([keras.layers.Embedding(8, 1, embeddings_initializer=scores), keras.layers.Flatten()])
    model.compile(keras.optimizers.Adam(0.3), keras_rs.losses.PairwiseLogisticLoss(), metrics=[keras_rs.metrics.NDCG()])
    unpadded = model.evaluate(opened(1), verbose=0)
    assert unpadded[1] < 0.95 and model.evaluate(opened(4), verbose=0) == pytest.approx(unpadded, rel=1e-5)
    model.fit(opened(6), epochs=30, verbose=0)
    assert model.evaluate(opened(4), verbose=0)[1] == pytest.approx(1)
