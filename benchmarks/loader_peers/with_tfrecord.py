"""The `tfrecord` package on the workload's files, under torch's `DataLoader`."""

import itertools
import random

import torch
from tfrecord import iterator_utils, tfrecord_loader

from benchmarks.loader_peers.torch_loading import epochs_of


class Examples(torch.utils.data.IterableDataset):
    """Each worker reads whole files. `MultiTFRecordDataset` would load indexes, and draw a file for every record."""

    def __init__(self, job):
        self.job = job

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        files = self.job.files[worker.id :: worker.num_workers]
        random.shuffle(files)
        examples = itertools.chain.from_iterable(tfrecord_loader(path, None) for path in files)
        return iterator_utils.shuffle_iterator(examples, self.job.shuffle_buffer // worker.num_workers)


def epochs(job):
    return epochs_of(job, Examples(job), job.pack)
