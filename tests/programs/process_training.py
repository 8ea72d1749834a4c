"""A job on JAX or torch that can be killed: `python -m tests.programs.process_training FILES CHECKPOINTS [STEP]`."""

import itertools
import json
import os
import signal
import sys

import keras

from keras_dsops import distribute, parsed_tfrecords
from keras_dsops.callbacks import Resume
from tests.support.models import Regressor, compiled
from tests.support.processes import join_job

_, count = join_job()
files, directory, *last_step = sys.argv[1:]
steps = itertools.count(1)


def after_step(batch, logs):
    if [str(next(steps))] == last_step:
        os.kill(os.getpid(), signal.SIGKILL)


train = parsed_tfrecords(files, label="y", batch_size=12, seed=0)
if count > 1:
    keras.distribution.set_distribution(distribution := keras.distribution.DataParallel())
    train = distribute(train, distribution)
model = compiled(Regressor(), optimizer=keras.optimizers.Adam(0.01), jit_compile="auto")
callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step), Resume(directory, train, save_freq=4)]
history = model.fit(train, epochs=3, callbacks=callbacks, verbose=0).history
weights = [weight.tolist() for weight in model.get_weights()]
print(json.dumps({"outcome": [*weights, history["loss"][-1], history["mae"][-1]], "steps": next(steps) - 1}))
