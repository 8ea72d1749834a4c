"""What is particular to the sources that read files."""

import pytest

from tests.support.datasets import graph_nodes, id_batches
from tests.support.modes import every_file_mode, open_in
from tests.support.records import write_shards


@pytest.mark.parametrize("budget", [40_000, 2**28])
def test_both_readers_give_the_same_batches(tmp_path, budget):
    files = write_shards(
        tmp_path, [700, 3, 450], ["", "ZLIB", "GZIP"], lambda n: {"id": n, "pad": b"x" * (n % 3 * 1500)}
    )
    fast, portable = (
        open_in(mode, files, seed=3, tuning={"memory_budget": budget * 20}) for mode in ("fast", "portable")
    )
    assert id_batches(fast) == id_batches(portable)


@every_file_mode
def test_runs_on_the_raw_ops(tmp_path, mode):
    files = write_shards(tmp_path, [5])
    assert "MaxIntraOpParallelismDataset" not in graph_nodes(open_in(mode, files))
    found = graph_nodes(open_in(mode, files, tuning={"intra_op_parallelism": 1}))
    assert {"ParseExampleDatasetV2", "LegacyParallelInterleaveDatasetV2", "MaxIntraOpParallelismDataset"} <= set(found)
