"""Tells reddish discs from bluish squares, pixel by pixel. One crop, flip and rotation moves an image and its mask."""

import io
import tempfile

import keras
import numpy as np
import PIL.Image
import PIL.ImageDraw
from keras import layers

import keras_dsops

DISC, SQUARE, MARGIN = 1, 2, 255
random = np.random.default_rng(0)


def encoded(picture, format):
    picture.save(file := io.BytesIO(), format)
    return file.getvalue()


def drawing():
    width, height = random.integers(48, 96, 2).tolist()
    image = PIL.Image.fromarray(random.integers(0, 120, (height, width, 3), np.uint8))
    mask = PIL.Image.new("L", image.size)
    for kind, shape, colour in ((DISC, "ellipse", (200, 90, 60)), (SQUARE, "rectangle", (60, 90, 200))):
        corner = random.integers(0, [width - 30, height - 30])
        box = [*corner, *corner + random.integers(20, 36)]
        getattr(PIL.ImageDraw.Draw(image), shape)(box, colour)
        getattr(PIL.ImageDraw.Draw(mask), shape)(box, kind)
    return {"image": encoded(image, "JPEG"), "mask": encoded(mask, "PNG")}


keras.utils.set_random_seed(0)
with tempfile.TemporaryDirectory() as directory:
    keras_dsops.write_tfrecords(directory, [drawing() for _ in range(400)])

    features = {
        "image": keras_dsops.Image(32, resize="pad", random_crop=0.5, random_flip=True),
        "mask": keras_dsops.Mask(like="image", fill=MARGIN),
    }
    train, test = keras_dsops.parsed_tfrecords(
        directory,
        features,
        inputs="image",
        label="mask",
        augment=layers.RandomRotation(0.1),
        validation_split=0.2,
        subset="both",
    )
    hidden = [layers.Rescaling(1 / 255), layers.Conv2D(16, 3, padding="same", activation="relu")]
    model = keras.Sequential([train.keras_inputs(), *hidden, layers.Conv2D(3, 1, activation="softmax")])
    overlap = keras.metrics.MeanIoU(3, ignore_class=MARGIN, sparse_y_pred=False)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=MARGIN)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=[overlap])
    model.fit(train, epochs=8, verbose=2)
    print(f"mean overlap of the classes: {model.evaluate(test, verbose=0)[1]:.3f}")
