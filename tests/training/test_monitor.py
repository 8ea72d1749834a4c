"""Pipelines whose bottleneck is built in, by a margin far above any timing noise."""

import time

import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

from keras_dsops import Image, Tuning, parsed_tfrecords
from keras_dsops.callbacks import InputMonitor
from keras_dsops.training import monitor
from tests.support.models import Recorder
from tests.support.pictures import encoded
from tests.support.records import example, write, write_shards
from tests.support.samples import picture


def slowly(x):
    return tf.ensure_shape(tf.numpy_function(lambda x: time.sleep(0.3) or x, [x], x.dtype), x.shape)


@pytest.mark.parametrize(
    ("slow_part", "advice"), [("input", "moving `transform` into the model"), ("model", "keeping up")]
)
def test_input_monitor_tells_who_is_slow(tmp_path, capsys, slow_part, advice):
    dataset = parsed_tfrecords(
        write_shards(tmp_path, [48]),
        inputs="x",
        label="y",
        batch_size=4,
        transform=slowly if slow_part == "input" else None,
    )
    model = keras.Sequential(
        [keras.layers.Lambda(slowly if slow_part == "model" else tf.identity, (2,)), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mae", jit_compile=False)
    [share] = model.fit(dataset, callbacks=[InputMonitor()], verbose=0).history["input_wait"]
    assert (share > 0.5) == (slow_part == "input") and advice in capsys.readouterr().out


@pytest.mark.parametrize("index", [True, False])
def test_input_monitor_changes_nothing_else(tmp_path, index):
    dataset = parsed_tfrecords(write_shards(tmp_path, [50]), label="y", batch_size=8, index=index)
    epochs = Recorder().record(dataset, [InputMonitor(verbose=False)], steps_per_execution=3, epochs=3)
    assert [sorted(epoch) for epoch in epochs] == [list(range(50))] * 3


def test_bench_names_the_slowest_stage(tmp_path, command):
    noise = np.random.default_rng(0).integers(0, 255, (600, 600, 3), np.uint8)
    write(tmp_path / "read", [{"id": 1, "unused": noise[:20].tobytes()}] * 300, "GZIP")
    write(tmp_path / "decode", [{"photo": encoded(PIL.Image.fromarray(noise // 255), "PNG")}] * 64)
    write(tmp_path / "parse", [example({"words": [b""] * 1000})] * 20_000)
    for stage, options in [("read", ["--feature", "id"]), ("decode", []), ("parse", [])]:
        assert (
            command("bench", tmp_path / stage, "--seconds", 1, "--batch-size", 32, "--json", *options)["slowest"]
            == stage
        )
    assert "The slowest stage is decode" in command("bench", tmp_path / "decode", "--seconds", 1)


def test_the_compiled_parser_is_advised_only_where_it_would_help(tmp_path):
    def is_advised(files, features=None, **keywords):
        return 'parser="compiled"' in monitor._advice(parsed_tfrecords(files, features, **keywords))

    numbers = write_shards(tmp_path / "numbers", [3])
    photos = write(tmp_path / "photos", [{"id": 1, "photo": encoded(picture(2, 2), "PNG")}])
    assert is_advised(numbers) and is_advised(numbers, index=False)
    assert not is_advised(numbers, tuning=Tuning(parser="compiled")) and not is_advised(numbers, cache=True)
    assert not is_advised(photos, {"photo": Image()}, label="id") and not is_advised(photos, inputs="photo")
