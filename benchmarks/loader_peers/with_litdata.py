"""LitData on its own chunks. Its default shuffle moves blocks of 256 records, and then the records within each."""

import functools

import litdata
import numpy as np

from benchmarks.loader_peers.job import CORES
from benchmarks.loader_peers.torch_loading import epochs_of


def _items(job, path):
    for record in job.packed_records([path]):
        yield record if job.has_images else np.frombuffer(record, np.uint8)


def epochs(job):
    def item_loader():
        # Rows of numbers have one size, so the loader for tokens can cut them straight from a mapped chunk.
        return None if job.has_images else litdata.TokensLoader(job.row.itemsize)

    def write(directory):
        items = functools.partial(_items, job)
        litdata.optimize(
            items,
            job.files,
            str(directory),
            chunk_bytes="16MB",
            num_workers=1,
            item_loader=item_loader(),
            verbose=False,
        )

    dataset = litdata.StreamingDataset(str(job.converted("litdata", write)), item_loader=item_loader(), shuffle=True)
    # A small batch of numbers costs more to send from a worker than to read.
    workers = 0 if job.has_small_batches and not job.has_images else CORES
    # The pixels are in shared memory already, so coalescing would only copy them.
    return epochs_of(job, dataset, loader=litdata.StreamingDataLoader, workers=workers, shm_coalesce=False)
