"""DALI on the CPU: `fn.readers.tfrecord` on the workload's files, with their indexes."""

from nvidia.dali import fn, pipeline_def, tfrecord, types
from tfrecord.tools.tfrecord2idx import create_index

from benchmarks.loader_peers.job import CORES

KINDS = {"int64": (tfrecord.int64, 0), "float32": (tfrecord.float32, 0.0), "string": (tfrecord.string, "")}


def epochs(job):
    def write(directory):
        for number, path in enumerate(job.files):
            create_index(path, directory / f"{number}.idx")

    indexes = job.converted("dali", write)
    features = {name: tfrecord.FixedLenFeature(shape, *KINDS[kind]) for name, (kind, shape) in job.features.items()}
    # Only images gain from more threads. Numbers are faster with one, and with the static executor.
    threads = CORES if job.has_images else 1

    @pipeline_def(batch_size=job.batch_size, num_threads=threads, device_id=None, exec_dynamic=False)
    def define():
        read = fn.readers.tfrecord(
            path=job.files,
            index_path=[str(indexes / f"{number}.idx") for number in range(len(job.files))],
            features=features,
            random_shuffle=True,
            initial_fill=job.shuffle_buffer,
            pad_last_batch=True,
        )
        if job.has_images:
            # This decodes only the crop. The workload's photographs are all 4 to 3.
            crop = fn.decoders.image_random_crop(
                read["image"], random_area=[job.least_area, 1], random_aspect_ratio=[4 / 3] * 2
            )
            flips = fn.random.coin_flip()
            read["image"] = fn.resize_crop_mirror(crop, size=job.image_size, antialias=False, mirror=flips)
        if job.stacked:
            cast = {name: fn.cast(read[name], dtype=types.FLOAT) for name in read if job.features[name][0] == "int64"}
            read["x"] = fn.stack(*(cast.get(name, read[name]) for name in job.inputs))
        return tuple(read[name] for name in job.arrays)

    pipeline = define()
    pipeline.build()

    def epoch():
        # The reader never ends. It pads the last batch of an epoch, and the padding is cut off here.
        for left in range(job.records, 0, -job.batch_size):
            yield {name: output.as_array()[:left] for name, output in zip(job.arrays, pipeline.run(), strict=True)}

    return epoch
