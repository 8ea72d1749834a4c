"""What is particular to the sources that read files."""

import numpy as np
import pytest

from tests.support.datasets import graph_nodes, id_batches
from tests.support.modes import every_file_mode, open_in
from tests.support.records import write_shards


@pytest.mark.parametrize("mode", ["fast", "streamed"])
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_one_class_files_are_well_mixed_at_ten_times_the_budget(tmp_path, mode, compression):
    files = write_shards(
        tmp_path, [3000] * 10, [compression], lambda number: {"class": number // 3000, "pad": b"x" * 50}
    )
    dataset = open_in(mode, files, inputs="class", seed=0, tuning={"memory_budget": 30_000 * 98 // 10})
    assert np.mean([len(set(batch)) for batch in id_batches(dataset)]) >= 9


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
