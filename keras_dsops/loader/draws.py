"""The random numbers that crop and flip a record's images.

They follow the epoch, the feature's name and the record's number, and so not its batch, its worker or a resume. Where
an epoch repeats records, they also follow the place of each repeat.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from keras_dsops.images.geometry import DRAWS, draws_from
from keras_dsops.loader.description import FilesDescription
from keras_dsops.plan import hashing
from keras_dsops.plan.window import Epoch


def draws_for(description: FilesDescription, epoch: Epoch, keys: np.ndarray) -> np.ndarray:
    """`[keys, random images, DRAWS]`."""
    draws = np.empty((len(keys), len(description.random_images), DRAWS), np.float32)
    for number, image in enumerate(description.random_images):
        seeds = [hashing.derive(epoch.seed, image.name, draw) for draw in range(DRAWS)]
        draws[:, number] = draws_from(image.spec, np.stack([hashing.uniform(seed, keys) for seed in seeds], 1))
    return draws


def streamed_keys(description: FilesDescription, step: int) -> np.ndarray:
    """Without an index, a record's place in the epoch stands for its number. A chunk is then one batch."""
    return step * description.batch_spec.batch_size + np.arange(description.batch_spec.batch_size)


def draws_of_chunks(description: FilesDescription, epoch: Epoch, first_step: int, batches: int) -> Iterator[np.ndarray]:
    """For chunks of this many batches. Those of streamed files never end, and may be more than a chunk has rows."""
    if description.arguments.index is False:
        yield from (draws_for(description, epoch, streamed_keys(description, n)) for n in itertools.count(first_step))
    for window in description.windows(epoch, first_step):
        keys = description.draw_keys(window)
        for begin, end in itertools.pairwise(window.chunk_starts(batches).tolist()):
            yield draws_for(description, epoch, keys[begin:end])
