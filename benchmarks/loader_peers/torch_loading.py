"""What the peers that use torch's `DataLoader` have in common."""

import torch

from benchmarks.loader_peers.job import CORES


def shared_empty(shape, dtype):
    """A worker decodes straight into shared memory, so the pixels are not copied when they are sent."""
    return torch.empty(shape, dtype=getattr(torch, dtype.__name__)).share_memory_()


def epochs_of(job, dataset, to_record=None, loader=torch.utils.data.DataLoader, workers=CORES, **options):
    def collate(items):
        return job.collate(list(map(to_record, items)) if to_record else items, shared_empty)

    batches = loader(
        dataset,
        batch_size=job.batch_size,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
        # LitData's conversion changes the default to spawning, which cannot send `collate`.
        multiprocessing_context="fork" if workers else None,
        **options,
    )
    return lambda: map(job.batch, batches)
