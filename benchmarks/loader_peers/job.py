"""A workload as the peers see it, and the work that they have in common.

In a peer's own format a record is one field of bytes: its packed numbers, and then its JPEG if it has one. That is the
cheapest thing for each library to read, and one `join` turns it into a batch.
"""

import dataclasses
import functools
import os
import pathlib
import random
import shutil

import cv2
import numpy as np

CORES = os.cpu_count()
# There is a worker for each core already.
cv2.setNumThreads(0)


@dataclasses.dataclass
class Job:
    files: list
    directory: str
    features: dict  # From each name to its dtype and shape.
    records: int
    batch_size: int
    stacked: bool
    shuffle_buffer: int
    image_size: list
    least_area: float

    @property
    def has_images(self):
        return "image" in self.features

    @property
    def has_small_batches(self):
        return self.batch_size < 256

    @functools.cached_property
    def inputs(self):
        return [name for name in self.features if name != "label"]

    @property
    def steps(self):
        return -(-self.records // self.batch_size)

    @functools.cached_property
    def arrays(self):
        """The dtype and shape of a record in each array of a batch."""
        arrays = dict(self.features)
        if self.stacked:
            arrays = {"x": ("float32", [len(self.inputs)]), "label": arrays["label"]}
        if self.has_images:
            arrays["image"] = ("uint8", [*self.image_size, 3])
        return {name: (np.dtype(dtype), tuple(shape)) for name, (dtype, shape) in arrays.items()}

    @functools.cached_property
    def row(self):
        return np.dtype([(name, *array) for name, array in self.arrays.items() if name != "image"])

    def converted(self, name, write):
        """The directory that `write` fills the first time."""
        directory = pathlib.Path(self.directory, name)
        if not (directory / "_SUCCESS").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            write(directory)
            (directory / "_SUCCESS").touch()
        return directory

    def pack(self, example):
        """Takes what the `tfrecord` package parses."""
        if self.stacked:
            example["x"] = np.concatenate([example[name] for name in self.inputs], dtype=np.float32)
        return b"".join([example[name].tobytes() for name in self.row.names]) + example.get("image", b"")

    def packed_records(self, files=None):
        # This imports torch, which Grain's workers do not need.
        from tfrecord import tfrecord_loader

        return (self.pack(example) for path in files or self.files for example in tfrecord_loader(path, None))

    def collate(self, records, empty=np.empty):
        """Runs in a worker, and gives the numbers as one buffer, because each array that is sent has a cost."""
        if not self.has_images:
            return (bytearray().join(records),)
        size = self.row.itemsize
        images = empty((len(records), *self.image_size, 3), np.uint8)
        for record, image in zip(records, np.asarray(images), strict=True):
            self.crop_into(image, np.frombuffer(record, np.uint8, offset=size))
        return bytearray().join(record[:size] for record in records), images

    def batch(self, collated):
        """The numbers are views of the rows, so no peer pays for copying them into columns."""
        rows = np.frombuffer(collated[0], self.row)
        batch = {name: rows[name] for name in self.row.names}
        return batch | {"image": np.asarray(collated[1])} if self.has_images else batch

    def crop_into(self, image, encoded):
        pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
        scale = random.uniform(self.least_area, 1) ** 0.5
        height, width = (int(side * scale) for side in pixels.shape[:2])
        top, left = random.randint(0, pixels.shape[0] - height), random.randint(0, pixels.shape[1] - width)
        cv2.resize(pixels[top : top + height, left : left + width], image.shape[1::-1], image)
        if random.getrandbits(1):
            cv2.flip(image, 1, image)
