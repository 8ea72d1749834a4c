import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops import Image, Tuning, parsed_tfrecords
from keras_dsops.cache import store
from keras_dsops.pipeline import caching, fast_reader
from tests.support import finish, ids, start_python, write, write_shards
from tests.test_keras import SCHEMA, every_kind
from tests.test_ops import plain


def epochs(dataset):
    return [tf.nest.map_structure(plain, batch) for _ in range(2) for batch in dataset]


def row(n):
    numbers = {"id": n, "wide": [n] * 20, "pair": [n / 2, 1.0], "y": 1.0, "list": [n] * (n % 4), "empty": []}
    return numbers | {"word": b"\0" * (n % 3), "words": [b"a", b"%d" % n], "tags": [b"t"] * (n % 3) or None}


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=3).filter(lambda sizes: sum(sizes) > 30),
    on_disk=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 12),
            "remainder": st.sampled_from(["keep", "drop", "pad"]),
            "shuffle": st.booleans(),
            "inputs": st.sampled_from([None, ["id", "pair", "wide"], ["id", "y"], {"w": "word", "v": "words"}]),
            "tuning": st.sampled_from([None, Tuning(memory_budget=20_000)]),
        }
    ),
    split=st.sampled_from([{}, {"validation_split": 0.3, "subset": "training"}]),
)
def test_cached_batches_equal_uncached_ones(tmp_path_factory, sizes, on_disk, options, split):
    files = write_shards(tmp_path_factory.mktemp("data"), sizes, ["", "GZIP"], row)
    place = tmp_path_factory.mktemp("columns") if on_disk else True
    cached, uncached = (parsed_tfrecords(files, label="y", seed=4, cache=c, **options, **split) for c in (place, False))
    assert cached.element_spec == uncached.element_spec and epochs(cached) == epochs(uncached)


@pytest.mark.parametrize("photo", [Image(2), Image(2, random_crop=0.3, random_flip=True)])
def test_every_kind_of_feature(tmp_path, photo):
    file = write(tmp_path / "a", [every_kind(n % 2) for n in range(7)])
    cached, uncached = (
        parsed_tfrecords(file, {**SCHEMA, "photo": photo}, batch_size=3, seed=0, cache=c)
        for c in (tmp_path / "c", False)
    )
    assert epochs(cached) == epochs(uncached)


def test_batches_that_are_kept_are_not_overwritten(tmp_path):
    files = write_shards(tmp_path, [600], make=lambda n: {"id": n, "v": [n] * 100})
    dataset = parsed_tfrecords(files, batch_size=10, cache=True, tuning=Tuning(memory_budget=50_000))
    kept = [*dataset, *dataset]
    assert sorted(ids(kept)) == sorted([*range(600)] * 2)
    assert all((batch["v"] == batch["id"][:, None]).numpy().all() for batch in kept)


def test_transform_runs_each_epoch_and_files_are_not_read_again(tmp_path):
    file, factor = write(tmp_path / "a", [{"v": 1.0}]), tf.Variable(2.0)
    dataset = parsed_tfrecords(file, inputs="v", cache=True, transform=lambda v: v * factor)
    file.unlink()
    assert epochs(dataset) == [[2], [2]]
    factor.assign(3)
    assert epochs(dataset) == [[3], [3]]


def test_a_directory_is_reused_until_stale_or_damaged(tmp_path, monkeypatch):
    builds, jobs = [], fast_reader.indexed_jobs
    monkeypatch.setattr(fast_reader, "indexed_jobs", lambda *arguments: builds.append(1) or jobs(*arguments))

    def read(feature=None, **keywords):
        features = feature and {"id": feature}
        dataset = parsed_tfrecords(
            tmp_path / "a", features, inputs="id", shuffle=False, cache=tmp_path / "c", **keywords
        )
        return ids(dataset), len(builds), len(list((tmp_path / "c").iterdir()))

    write(tmp_path / "a", [{"id": 1}, {"id": 2}])
    assert read() == read(batch_size=1) == ([1, 2], 1, 1)
    write(tmp_path / "a", [{"id": 3}, {"id": 4}])
    assert read() == ([3, 4], 2, 1)
    for count, harm in enumerate([lambda data: data[:-1], lambda data: data[:-1] + b"\x01"], 3):
        [array] = (tmp_path / "c").rglob("*.npy")
        array.write_bytes(harm(array.read_bytes()))
        assert read() == ([3, 4], count, 1)
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    assert read() == ([3, 4], 5, 1)
    assert read(tf.io.FixedLenFeature([1], tf.int64)) == ([[3], [4]], 6, 1)


def test_a_killed_build_leaves_nothing_that_is_trusted(tmp_path):
    files = write_shards(tmp_path / "data", [40_000])
    script = """
import os, sys, keras_dsops
from keras_dsops.cache import store
append = store._GrowingArray.append
store._GrowingArray.append = lambda self, rows: os.kill(os.getpid(), 9) if self.shape[0] else append(self, rows)
keras_dsops.parsed_tfrecords(sys.argv[1], cache=sys.argv[2])
"""
    finish(start_python("-c", script, files, tmp_path / "c"), status=-9)
    assert list((tmp_path / "c").rglob("*.npy"))
    assert sorted(ids(parsed_tfrecords(files, cache=tmp_path / "c", batch_size=1000))) == list(range(40_000))


def test_too_large_for_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_memory_limit", lambda: 100_000)
    with pytest.raises(ValueError, match=r"about 180\.0 kB.*Pass a directory"):
        parsed_tfrecords(write_shards(tmp_path, [9000]), cache=True)


def test_arrays_are_ordinary_npy_files(tmp_path):
    parsed_tfrecords(write_shards(tmp_path / "data", [5]), inputs="id", cache=tmp_path / "c")
    [path] = (tmp_path / "c").rglob("*.npy")
    assert np.load(path).view(np.int64).ravel().tolist() == [0, 1, 2, 3, 4]
