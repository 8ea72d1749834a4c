"""Writes test data with stock TensorFlow, and reads it back with protobuf."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.confined import confinement
from tests.forking import ROOT, Python

CORPUS = ROOT.parent / "shared" / "corpus"
FIXTURES = ROOT / "tests" / "fixtures"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of real files is absent")


def feature(value):
    if isinstance(value, tf.train.Feature):
        return value
    if value is None:
        return tf.train.Feature()
    values = [value] if isinstance(value, bytes) else value if isinstance(value, list) else np.ravel(value).tolist()
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if values and isinstance(values[0], float):
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def features(values):
    return tf.train.Features(feature={name: feature(value) for name, value in values.items()})


def example(values):
    return tf.train.Example(features=features(values)).SerializeToString()


def sequence_example(context, lists):
    lists = {name: tf.train.FeatureList(feature=map(feature, steps)) for name, steps in lists.items()}
    return tf.train.SequenceExample(
        context=features(context), feature_lists=tf.train.FeatureLists(feature_list=lists)
    ).SerializeToString()


def write(path, rows, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(row if isinstance(row, bytes) else example(row))
    return path


def numbered_row(number):
    return {"id": number, "x": [number / 4, number % 7 / 2], "y": float(number % 2)}


def write_shards(directory, sizes, compressions=("",), make=numbered_row):
    """Records with the ids 0, 1, 2 and so on, in shards of these sizes."""
    bounds = np.cumsum([0, *sizes]).tolist()
    for shard in range(len(sizes)):
        rows = map(make, range(bounds[shard], bounds[shard + 1]))
        write(directory / f"part-{shard:05d}-of-{len(sizes):05d}", rows, compressions[shard % len(compressions)])
    return directory


def id_batches(dataset):
    return [tf.nest.flatten(batch)[0].numpy().tolist() for batch in dataset]


def ids(dataset):
    """The first tensor of each batch, which is `id` in the numbered rows."""
    return [number for batch in id_batches(dataset) for number in batch]


def values_of(proto):
    kind = proto.WhichOneof("kind")
    return list(getattr(proto, kind).value) if kind else []


def start_python(*arguments, env=None, fresh=False):
    """Only a `fresh` process has a hash seed of its own, and imports TensorFlow and Keras under `env`."""
    return (subprocess.Popen if fresh else Python)(
        [*(confinement() if fresh else ()), sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def free_port():
    with socket.create_server(("localhost", 0)) as server:
        return server.getsockname()[1]


def start_workers(*arguments):
    cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2))
    return [start_python(*arguments, env={"TF_CONFIG": config}) for config in configs]


def finish(process, timeout=300, status=0):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"{output[-9000:]}\n{errors[-5000:]}"
    return output


def run_python(*arguments, **options):
    return finish(start_python(*arguments, **options))


def run_pytest(program, fresh=False, **env):
    arguments = ("-m", "pytest", "-q", "--tb=native", "-p", "no:cacheprovider", f"tests/programs/{program}.py")
    return finish(start_python(*arguments, env=env, fresh=fresh), timeout=600)


def last_json(output):
    return json.loads(output.splitlines()[-1])
