"""MosaicML Streaming on its own MDS shards, with no compression or hashes."""

import operator

import streaming

from benchmarks.loader_peers.torch_loading import epochs_of


def epochs(job):
    def write(directory):
        with streaming.MDSWriter(out=str(directory), columns={"record": "bytes"}) as writer:
            for record in job.packed_records():
                writer.write({"record": record})

    # `StreamingDataset` tracks downloads even for local shards, which makes it several times slower on small records.
    dataset = streaming.LocalDataset(str(job.converted("mosaic", write)))
    return epochs_of(job, dataset, operator.itemgetter("record"), shuffle=True)
