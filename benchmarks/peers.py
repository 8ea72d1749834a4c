"""Other libraries on the same files. Each function gives a maker of batches, or `None` if it cannot run."""

import importlib.util
import io
import os
import pathlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from benchmarks import stock
from benchmarks.workloads import IMAGE_SIZE, LEAST_AREA, SHARDS


def tfds_builder(workload):
    import tensorflow_datasets as tfds

    directory = pathlib.Path(workload.files[0]).parent / "_tfds" / "bench" / "1.0.0"
    if not (directory / "dataset_info.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for shard, path in enumerate(workload.files):
            (directory / f"bench-train.tfrecord-{shard:05d}-of-{SHARDS:05d}").symlink_to(path)
        features = {name: tfds.features.Tensor(shape=s.shape, dtype=s.dtype) for name, s in workload.spec.items()}
        if workload.has_images:
            features["image"] = tfds.features.Image(shape=(375, 500, 3))
        split = tfds.core.SplitInfo("train", [workload.records // SHARDS] * SHARDS, num_bytes=0)
        tfds.folder_dataset.write_metadata(
            data_dir=directory, features=tfds.features.FeaturesDict(features), split_infos=[split], check_data=False
        )
    return tfds.builder_from_directory(directory)


def with_tfds(workload, resize=True):
    """As TFDS's guide to Keras has it: shuffle files, shuffle, batch, prefetch."""
    if workload.compression:
        return None
    dataset = tfds_builder(workload).as_dataset("train", shuffle_files=True)
    if workload.has_images and resize:
        dataset = dataset.map(
            lambda e: e | {"image": tf.cast(tf.image.resize(e["image"], IMAGE_SIZE), tf.uint8)}, stock.AUTO
        )
    batches = dataset.shuffle(256 if workload.has_images else stock.SHUFFLE_BUFFER).batch(workload.batch_size)
    batches = batches.map(lambda features: stock.to_element(workload, features), stock.AUTO).prefetch(stock.AUTO)
    return lambda: batches


def _dali_index(path):
    index = pathlib.Path(path).with_name(f"_{os.path.basename(path)}.idx")
    if not index.exists():
        sizes = np.concatenate(
            [tf.strings.length(records) + 16 for records in tf.data.TFRecordDataset(path).batch(4096)]
        )
        index.write_text("".join(f"{end - size} {size}\n" for end, size in zip(np.cumsum(sizes), sizes, strict=True)))
    return str(index)


def with_dali(workload, is_random=False):
    """`fn.readers.tfrecord` with its index files, on the CPU, with a thread for each core."""
    if workload.compression or not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        return None
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    kinds = {tf.int64: (tfrecord.int64, 0), tf.float32: (tfrecord.float32, 0.0), tf.string: (tfrecord.string, "")}
    features = {name: tfrecord.FixedLenFeature(spec.shape, *kinds[spec.dtype]) for name, spec in workload.spec.items()}

    @pipeline_def(batch_size=workload.batch_size, num_threads=os.cpu_count(), device_id=None)
    def define():
        read = fn.readers.tfrecord(
            path=workload.files,
            index_path=[_dali_index(path) for path in workload.files],
            features=features,
            random_shuffle=True,
            initial_fill=1_000 if workload.has_images else stock.SHUFFLE_BUFFER,
        )
        x = [read[name] for name in workload.inputs]
        if is_random:
            crop = fn.decoders.image_random_crop(x[0], random_area=[LEAST_AREA, 1], random_aspect_ratio=[4 / 3] * 2)
            x = [fn.flip(fn.resize(crop, size=IMAGE_SIZE, antialias=False), horizontal=fn.random.coin_flip())]
        elif workload.has_images:
            x = [fn.resize(fn.decoders.image(x[0], device="cpu"), size=IMAGE_SIZE, antialias=False)]
        if workload.stacked:
            x = [fn.stack(*(fn.cast(column, dtype=types.FLOAT) for column in x))]
        return *x, read["label"]

    pipeline = define()
    pipeline.build()
    return lambda: (
        [output.as_array() for output in pipeline.run()] for _ in range(workload.records // workload.batch_size)
    )


def with_grain(workload, is_random=False):
    """`TFRecordIterDataset`s, interleaved and window-shuffled. Grain has no Example parser, so TensorFlow's is used."""
    if workload.compression or not importlib.util.find_spec("grain"):
        return None
    import grain
    import PIL.Image

    @tf.function
    def parse(records):
        return stock.to_element(workload, tf.io.parse_example(records, workload.spec))

    def decode_one(data):
        image = PIL.Image.open(io.BytesIO(data))
        if not is_random:
            return np.asarray(image.resize(IMAGE_SIZE, PIL.Image.BILINEAR))
        part = np.multiply(image.size, random.uniform(LEAST_AREA, 1) ** 0.5)
        corner = (image.size - part) * [random.random(), random.random()]
        pixels = np.asarray(image.resize(IMAGE_SIZE, PIL.Image.BILINEAR, (*corner, *corner + part)))
        return pixels[:, :: random.choice([1, -1])]

    def decode(batch):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.stack(list(pool.map(decode_one, batch[0]["image"].numpy()))), batch[1]

    readers = [grain.experimental.TFRecordIterDataset(path) for path in workload.files]
    records = grain.experimental.InterleaveIterDataset(readers, cycle_length=SHARDS, iter_buffer_size=256)
    window = 1_000 if workload.has_images else stock.SHUFFLE_BUFFER
    shuffled = grain.experimental.WindowShuffleIterDataset(records, window_size=window, seed=0)
    batches = shuffled.batch(workload.batch_size, batch_fn=tf.constant).map(parse)
    batches = grain.experimental.ThreadPrefetchIterDataset(
        batches.map(decode) if workload.has_images else batches, prefetch_buffer_size=2
    )
    return lambda: batches


PEERS = {"TFDS": with_tfds, "DALI": with_dali, "Grain": with_grain}
