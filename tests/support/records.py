"""Writes test data, and reads it back, with the protobuf runtime and none of the package's code.

tests/test_test_setup.py checks that the files are those that stock TensorFlow writes.
"""

import pathlib
import struct
import tempfile
import zlib

import crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format


def _message_classes(*names):
    text = pathlib.Path(__file__).with_name("example.pbtxt").read_text()
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Example, SequenceExample = _message_classes("Example", "SequenceExample")


def _fill(feature, value):
    if hasattr(value, "SerializeToString"):  # A `tf.train.Feature`.
        feature.MergeFromString(value.SerializeToString())
    elif value is not None:
        values = [value] if isinstance(value, bytes) else value if isinstance(value, list) else np.ravel(value).tolist()
        first = values[0] if values else 0
        kind = "bytes_list" if isinstance(first, bytes) else "float_list" if isinstance(first, float) else "int64_list"
        getattr(feature, kind).SetInParent()
        getattr(feature, kind).value.extend(values)


def _fill_all(features, values):
    features.SetInParent()
    for name, value in values.items():
        _fill(features.feature[name], value)


def example(values):
    message = Example()
    _fill_all(message.features, values)
    return message.SerializeToString()


def sequence_example(context, lists):
    message = SequenceExample(feature_lists={})
    _fill_all(message.context, context)
    for name, steps in lists.items():
        stored = message.feature_lists.feature_list[name]
        for step in steps:
            _fill(stored.feature.add(), step)
    return message.SerializeToString()


def _with_checksum(data):
    crc = crc32c.crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload):
    return _with_checksum(struct.pack("<Q", len(payload))) + _with_checksum(payload)


def write(path, rows, compression=""):
    data = b"".join(frame(row if isinstance(row, bytes) else example(row)) for row in rows)
    if compression:
        compressor = zlib.compressobj(wbits={"ZLIB": 15, "GZIP": 31}[compression], memLevel=9)
        data = compressor.compress(data) + compressor.flush()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def stored_uncompressed(data, compression):
    """An order depends on the sizes of the files, which must not depend on the version of zlib."""
    parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    blocks = b"".join(struct.pack("<BHH", 0, len(part), len(part) ^ 0xFFFF) + part for part in parts)
    blocks += struct.pack("<BHH", 1, 0, 0xFFFF)
    if compression == "ZLIB":
        return b"\x78\x01" + blocks + struct.pack(">I", zlib.adler32(data))
    return b"\x1f\x8b\x08" + bytes(7) + blocks + struct.pack("<II", zlib.crc32(data), len(data))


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


def row_of(payload):
    """The values of an Example. Features with none are left out."""
    features = Example.FromString(payload).features.feature
    return {name: values for name in features if (values := values_of(features[name]))}


def stored_records(source):
    """The values of each Example in a file, or in the bytes of a plain one."""
    payloads = []
    while isinstance(source, bytes) and source:
        end = 12 + int.from_bytes(source[:8], "little")
        payloads, source = [*payloads, source[12:end]], source[end + 4 :]
    if not isinstance(source, bytes):
        import tensorflow as tf  # It is the judge of whether a file is sound.

        payloads = tf.data.TFRecordDataset(str(source), "GZIP" * str(source).endswith(".gz")).as_numpy_iterator()
    return list(map(row_of, payloads))


def shards(sizes, compressions=("",), **keywords):
    return write_shards(pathlib.Path(tempfile.mkdtemp()), sizes, compressions, **keywords)


def frames(count):
    return [frame(example(numbered_row(number))) for number in range(count)]


def flipped(data, position, bits=0xFF):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]
