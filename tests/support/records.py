"""Writes test data with stock TensorFlow, and reads it back with protobuf."""

import pathlib
import tempfile

import numpy as np
import tensorflow as tf

from keras_dsops.records import checksums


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


def values_of(proto):
    kind = proto.WhichOneof("kind")
    return list(getattr(proto, kind).value) if kind else []


def stored_records(source):
    """The values of each Example in a file, or in the bytes of a plain one. Features with none are left out."""
    payloads = []
    while isinstance(source, bytes) and source:
        end = 12 + int.from_bytes(source[:8], "little")
        payloads, source = [*payloads, source[12:end]], source[end + 4 :]
    if not isinstance(source, bytes):
        payloads = tf.data.TFRecordDataset(str(source), "GZIP" * str(source).endswith(".gz")).as_numpy_iterator()
    each = (tf.train.Example.FromString(payload).features.feature for payload in payloads)
    return [{name: values for name in features if (values := values_of(features[name]))} for features in each]


def shards(sizes, compressions=("",), **keywords):
    return write_shards(pathlib.Path(tempfile.mkdtemp()), sizes, compressions, **keywords)


def frames(count):
    return [checksums.frame(example(numbered_row(number))) for number in range(count)]


def flipped(data, position, bits=0xFF):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]
