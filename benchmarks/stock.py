"""Hand-written tf.data pipelines. The fastest of them in a run is the baseline."""

import os

import tensorflow as tf

from benchmarks.workloads import IMAGE_SIZE

AUTO = tf.data.AUTOTUNE
SHUFFLE_BUFFER = 10_000


def to_element(workload, features):
    x = {name: features[name] for name in workload.inputs}
    if workload.stacked:
        x = tf.stack([tf.cast(column, tf.float32) for column in x.values()], axis=1)
    return x, features["label"]


def shuffled_files(workload):
    return tf.data.Dataset.from_tensor_slices(workload.files).shuffle(len(workload.files))


def shuffled_records(workload, interleaved):
    files = shuffled_files(workload)

    def read(paths):
        return tf.data.TFRecordDataset(paths, workload.compression)

    records = files.interleave(read, num_parallel_calls=AUTO, deterministic=False) if interleaved else read(files)
    return records.shuffle(1_000 if workload.has_images else SHUFFLE_BUFFER)


def pipelines(workload):
    return _image_pipelines(workload) if workload.has_images else _table_pipelines(workload)


def _table_pipelines(workload):
    def parse(records):
        return to_element(workload, tf.io.parse_example(records, workload.spec))

    def batches(interleaved):
        return shuffled_records(workload, interleaved).batch(workload.batch_size)

    cores = min(os.cpu_count(), len(workload.files))

    def batches_of_file(path):
        # A file is open for each core, so together their buffers hold as much as those of the other pipelines.
        records = tf.data.TFRecordDataset(path, workload.compression).shuffle(SHUFFLE_BUFFER // cores)
        return records.batch(workload.batch_size).map(parse)

    within_files = shuffled_files(workload).interleave(
        batches_of_file, cycle_length=cores, num_parallel_calls=cores, deterministic=False
    )
    helper = tf.data.experimental.make_batched_features_dataset(
        workload.files,
        workload.batch_size,
        workload.spec,
        reader_args=[workload.compression],
        label_key=None if workload.stacked else "label",
        num_epochs=1,
        shuffle_buffer_size=SHUFFLE_BUFFER,
        prefetch_buffer_size=AUTO,
        reader_num_threads=AUTO,
        parser_num_threads=AUTO,
    )
    if workload.stacked:
        helper = helper.map(lambda features: to_element(workload, features), AUTO).prefetch(AUTO)
    return {
        "stock interleaved": batches(True).map(parse, AUTO).prefetch(AUTO),
        "stock sequential": batches(False).map(parse, AUTO).prefetch(AUTO),
        "stock hand-tuned": batches(False).prefetch(4).map(parse, 2).prefetch(2),
        "stock batched within files": within_files.prefetch(AUTO),
        "stock make_batched_features_dataset": helper,
    }


def filtered(workload, name, keeps):
    """`Dataset.filter` takes one record at a time, and parses only what it tests. The other way masks whole batches."""
    records, spec = shuffled_records(workload, False), workload.spec

    def parse(batch):
        return to_element(workload, tf.io.parse_example(batch, spec))

    def is_kept(serialized):
        return keeps(tf.io.parse_example(serialized, {name: spec[name]})[name])

    masked = records.batch(workload.batch_size).map(lambda batch: batch[is_kept(batch)], AUTO)
    return {
        "stock filter": records.filter(is_kept).batch(workload.batch_size).map(parse, AUTO).prefetch(AUTO),
        "stock masked batches": masked.rebatch(workload.batch_size).map(parse, AUTO).prefetch(AUTO),
    }


def mixed(workload, sources, weights, steps):
    """Serialized records are mixed, and then parsed a batch at a time. So the sources must have the same names."""
    each = [tf.data.TFRecordDataset(files).shuffle(SHUFFLE_BUFFER).repeat() for files in sources]
    batches = tf.data.Dataset.sample_from_datasets(each, weights).batch(workload.batch_size).take(steps)
    parsed = batches.map(lambda batch: to_element(workload, tf.io.parse_example(batch, workload.spec)), AUTO)
    return {"stock sample_from_datasets": parsed.prefetch(AUTO)}


def decode_image(workload, record, dtype):
    features = tf.io.parse_single_example(record, workload.spec)
    image = tf.image.resize(tf.io.decode_jpeg(features["image"], 3), IMAGE_SIZE)
    return {"image": tf.cast(image, dtype)}, features["label"]


def _image_pipelines(workload):
    def pipeline(dtype):
        decoded = shuffled_records(workload, False).map(lambda record: decode_image(workload, record, dtype), AUTO)
        return decoded.batch(workload.batch_size).prefetch(AUTO)

    return {"stock float32": pipeline(tf.float32), "stock uint8": pipeline(tf.uint8)}


def parse_only(workload):
    """The limit for anything that parses: one batch, already in memory, over and over."""
    batch = next(iter(shuffled_records(workload, False).batch(workload.batch_size)))
    batches = tf.data.Dataset.from_tensors(batch).repeat(workload.records // workload.batch_size)
    return batches.apply(tf.data.experimental.parse_example_dataset(workload.spec, num_parallel_calls=AUTO)).prefetch(2)


def decode_only(workload):
    """The limit for anything that uses TensorFlow's decoder: no reading, resizing or batches of pixels."""
    records = next(iter(shuffled_records(workload, False).batch(workload.batch_size)))
    images = tf.data.Dataset.from_tensor_slices(tf.io.parse_example(records, workload.spec)["image"])
    pixels = images.repeat(workload.records // workload.batch_size).map(
        lambda image: tf.reduce_max(tf.io.decode_jpeg(image, 3)[0, 0]), AUTO
    )
    return pixels.batch(workload.batch_size).prefetch(2)
