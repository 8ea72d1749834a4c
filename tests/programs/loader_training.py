"""A job on a loader that can be killed: `python -m tests.programs.loader_training FILES CHECKPOINTS [STEP]`."""

import itertools
import json
import os
import random
import signal
import sys

import keras
import numpy as np

from keras_dsops import Image, parsed_tfrecords
from keras_dsops.callbacks import InputMonitor, Resume

files, directory, *last_step = sys.argv[1:]
steps = itertools.count(1)
random.seed(1)  # Keras's layers draw their seeds from it. `keras.utils.set_random_seed` would import TensorFlow.
if keras.backend.backend() == "torch":
    sys.modules["torch"].manual_seed(1)


def after_step(batch, logs):
    if [str(next(steps))] == last_step:
        os.kill(os.getpid(), signal.SIGKILL)


def noisy(batch, seed):
    return batch[0] + np.random.default_rng(seed).random(batch[0].shape, np.float32), batch[1]


options = {"inputs": "image", "label": "y", "batch_size": 8, "validation_split": 0.2, "subset": "both"}
image = Image(4, 1, "float32", random_crop=0.3, random_flip=True)
train, validation = parsed_tfrecords(files, {"image": image}, augment=noisy, format="numpy", **options)
scaling = train.adapt(keras.layers.Normalization())
model = keras.Sequential(
    [train.keras_inputs(), scaling, keras.layers.Flatten(), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
)
model.compile(keras.optimizers.Adam(0.01), "mse")
callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_end=after_step),
    Resume(directory, train, 2),
    InputMonitor(False),
]
history = model.fit(train, validation_data=validation, epochs=4, class_weight={1: 2.0}, callbacks=callbacks, verbose=0)
outcome = [*(each.tolist() for each in model.get_weights()), model.predict(validation, verbose=0).tolist()]
report = {"outcome": outcome, "loss": history.history["val_loss"][-1], "steps": next(steps) - 1}
print(json.dumps(report | {"has_tensorflow": "tensorflow" in sys.modules}))
