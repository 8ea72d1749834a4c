"""Grain on an ArrayRecord file, which is its own format and is faster than its TFRecord reader."""

import functools
import itertools
import sys

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.loader_peers.job import CORES


@functools.lru_cache(1)
def _order(records, epoch):
    return np.random.default_rng(epoch).permutation(records)


def _read_batch(job, source, number):
    epoch, step = divmod(number, job.steps)
    keys = _order(job.records, epoch)[step * job.batch_size :][: job.batch_size]
    return job.collate(source.__getitems__(keys.tolist()))


def epochs(job):
    def write(directory):
        # Random access needs groups of one record.
        writer = ArrayRecordWriter(str(directory / "records"), "group_size:1,uncompressed")
        for record in job.packed_records():
            writer.write(record)
        writer.close()

    source = grain.sources.ArrayRecordDataSource(str(job.converted("grain", write) / "records"))
    if job.has_small_batches:
        batches = grain.MapDataset.source(source).shuffle(0).batch(job.batch_size, batch_fn=job.collate).repeat()
        workers = CORES
    else:
        # One read for a large batch is twice as fast as `shuffle` and `batch`, and on two cores workers add nothing.
        batches = grain.MapDataset.range(sys.maxsize).map(functools.partial(_read_batch, job, source))
        workers = CORES if CORES > 2 else 0
    # Grain advises no reading threads for data in memory. Its workers last as long as an iterator, so this one repeats.
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    iterator = iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))
    return lambda: map(job.batch, itertools.islice(iterator, job.steps))
