"""What `Bucket`, `Pack` and `"balanced"` work out from all records is kept, and never taken for something else."""

import itertools

import pytest

from keras_dsops import Bucket, Pack, Padded, Split, Tuning, parsed_tfrecords
from keras_dsops.catalog import results
from keras_dsops.catalog.columns import Catalog
from keras_dsops.structures import flatten
from tests.support.records import write_shards

WAYS = [
    {"batching": Bucket("a", widths=3)},
    {"batching": Bucket("a", widths=4)},
    {"batching": Bucket("a", widths=3), "shuffle": False},
    {"batching": Bucket("a", widths=3), "features": {"a": Padded(multiple=5)}},
    {"batching": Bucket("b", widths=3), "inputs": "b"},
    {"batching": Pack("a", 16)},
    {"batching": Pack("a", 17)},
    {"batching": Pack("a", 16, split=True)},
    {"batching": Pack("a", 16), "features": {"a": Padded(4, truncate=True)}},
    {"batching": Pack("a", 16), "tuning": Tuning(memory_budget=20_000)},
    {"batching": Pack("b", 16), "inputs": "b"},
    {"sample": "balanced", "label": "y"},
    {"sample": "balanced", "label": "z"},
]
CHOICES = [
    {},
    {"where": lambda f: f["y"] != 1},
    {"where": lambda f: f["y"] != 2},
    {"validation_split": 0.3, "subset": "training"},
    {"validation_split": Split(fold=(0, 3)), "subset": "training"},
]


def row(number, shift=0):
    lists = {"a": [number] * ((number + shift) * 7 % 13 + 1), "b": [number] * (number % 5 + 1)}
    return lists | {"y": number % 7 % 3, "z": int(number < 9)}


def epoch(files, **keywords):
    loader = parsed_tfrecords(files, **{"inputs": "a", "batch_size": 8, "seed": 0, "format": "numpy"} | keywords)
    return [[part.tolist() for part in flatten(batch)] for batch in loader]


def test_each_call_gets_its_own_results(tmp_path, monkeypatch):
    files = write_shards(tmp_path, [50, 40], make=row)
    calls = [way | choice for way, choice in itertools.product(WAYS, CHOICES)]
    expected = [epoch(files, **call) for call in calls]
    monkeypatch.setattr(results, "_FEWEST_RECORDS", 0)
    assert [epoch(files, **call) for call in calls * 2] == expected * 2


@pytest.mark.parametrize("way", [WAYS[0], WAYS[5], WAYS[-1]])
def test_a_later_call_reads_no_column_until_a_file_or_the_result_changes(tmp_path, cache_directory, monkeypatch, way):
    changed = epoch(write_shards(tmp_path, [50, 40], make=lambda n: row(n + (n > 60), n > 60)), **way)
    files, parts, reads = write_shards(tmp_path, [50, 40], make=row), Catalog.parts, []
    monkeypatch.setattr(results, "_FEWEST_RECORDS", 0)
    expected = epoch(files, **way)
    monkeypatch.setattr(Catalog, "parts", lambda *arguments: reads.append(1) or parts(*arguments))
    assert epoch(files, **way) == expected and not reads
    for path in cache_directory.glob("columns/*"):
        path.write_bytes(b"\xff" + path.read_bytes()[1:])
    assert epoch(files, **way) == expected and reads
    write_shards(tmp_path, [50, 40], make=lambda n: row(n + (n > 60), n > 60))
    assert epoch(files, **way) == changed != expected
