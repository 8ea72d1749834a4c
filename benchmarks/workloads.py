"""The benchmark data: generated once, with stock TensorFlow, into `build/bench`."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

ROOT = pathlib.Path(os.environ.get("BENCH_DATA", "build/bench")).resolve()
SHARDS = 8
IMAGE_SIZE = (224, 224)
LEAST_AREA = 0.3  # Of a random crop.
LONGEST_TEXT = 1024
SERIES_LENGTH = 2_000
FRAMES = 60


def ints(*values):
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def floats(*values):
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def strings(*values):
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))


def narrow(rng, number):
    return {"id": ints(number), "a": floats(rng.random()), "b": floats(rng.random()), "label": ints(number % 2)}


def wide(rng, number):
    features = {f"float_{i}": floats(value) for i, value in enumerate(rng.random(13).tolist())}
    features |= {f"int_{i}": ints(value) for i, value in enumerate(rng.integers(0, 100_000, 26).tolist())}
    return features | {"id": ints(number), "label": ints(number % 2)}


def tokens(rng, number):
    return {"id": ints(number), "tokens": ints(*rng.integers(0, 30_000, 128).tolist()), "label": ints(number % 2)}


def text(rng, number):
    """Lengths as they are in text: most are short, and a few are very long."""
    length = min(max(int(rng.lognormal(5, 0.8)), 1), LONGEST_TEXT)
    return {"tokens": ints(*rng.integers(1, 30_000, length).tolist()), "label": ints(number % 2)}


def jpeg(rng, number):
    """A 500x375 crop of one of scikit-learn's two photographs."""
    photo = _photos()[number % 2]
    top, left = rng.integers(0, photo.shape[0] - 375), rng.integers(0, photo.shape[1] - 500)
    encoded = tf.io.encode_jpeg(photo[top : top + 375, left : left + 500], quality=90).numpy()
    return {"image": strings(encoded), "label": ints(number % 2)}


def clip(rng, number):
    """A pan over one of those photographs, in frames of 128x128."""
    photo, top = _photos()[number % 2], rng.integers(0, 290)
    frames = (photo[top : top + 128, left : left + 128] for left in range(0, 8 * FRAMES, 8))
    return {
        "frames": strings(*(tf.io.encode_jpeg(each, quality=90).numpy() for each in frames)),
        "label": ints(number % 2),
    }


def speech(rng, number):
    """One to three seconds of noise, at 16 kHz."""
    samples = rng.uniform(-1, 1, (rng.integers(16_000, 48_000), 1)).astype(np.float32)
    return {"wav": strings(tf.audio.encode_wav(samples, 16_000).numpy()), "label": ints(number % 2)}


def series(rng, number):
    return {"id": ints(number), "values": floats(*rng.random(SERIES_LENGTH).tolist())}


@functools.cache
def _photos():
    from sklearn.datasets import load_sample_images

    return load_sample_images().images


@dataclasses.dataclass(frozen=True)
class Workload:
    make: Callable
    records: int
    batch_size: int = 1024
    compression: str = ""
    stacked: bool = False

    @property
    def has_images(self):
        return self.make is jpeg

    @functools.cached_property
    def spec(self):
        spec = {}
        with tf.init_scope():
            sample = self.make(np.random.default_rng(0), 0)
        for name, feature in sample.items():
            kind = feature.WhichOneof("kind")
            count = len(getattr(feature, kind).value)
            dtype = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}[kind]
            spec[name] = tf.io.FixedLenFeature([count] if count > 1 else [], dtype)
        return spec

    @property
    def inputs(self):
        return [name for name in self.spec if name != "label"]

    @functools.cached_property
    def files(self):
        directory = ROOT / f"{self.make.__name__}-{self.records}{self.compression}"
        files = [directory / f"part-{shard:05d}-of-{SHARDS:05d}" for shard in range(SHARDS)]
        if not (directory / "_SUCCESS").exists():
            directory.mkdir(parents=True, exist_ok=True)
            rng = np.random.default_rng(0)
            for path, numbers in zip(files, np.array_split(np.arange(self.records), SHARDS), strict=True):
                with tf.io.TFRecordWriter(str(path), self.compression) as writer:
                    for number in numbers.tolist():
                        features = tf.train.Features(feature=self.make(rng, number))
                        writer.write(tf.train.Example(features=features).SerializeToString())
            (directory / "_SUCCESS").touch()
        return [str(path) for path in files]

    def linked(self, count):
        """A larger data set, as links to the same shards. It stays in the page cache, as the small one does."""
        directory = ROOT / f"{self.make.__name__}-{self.records}{self.compression}-in-{count}-shards"
        if not (directory / "_SUCCESS").exists():
            directory.mkdir(parents=True, exist_ok=True)
            for shard in range(count):
                (directory / f"part-{shard:05d}-of-{count:05d}").hardlink_to(self.files[shard % len(self.files)])
            (directory / "_SUCCESS").touch()
        return directory


WORKLOADS = {
    "narrow": Workload(narrow, 800_000),
    "wide": Workload(wide, 160_000),
    "tokens": Workload(tokens, 160_000),
    "wide-32": Workload(wide, 160_000, batch_size=32, stacked=True),
    "jpeg": Workload(jpeg, 3_200, batch_size=64),
    "narrow-gzip": Workload(narrow, 800_000, compression="GZIP"),
}
SPEECH = Workload(speech, 2_400)
SERIES = Workload(series, 2_000, batch_size=256)
CLIPS = Workload(clip, 640, batch_size=8)
