"""The `files` argument, and the index."""

import gzip
import os
import re
import shutil
import time

import pytest
import tensorflow as tf

from keras_dsops import build_index, messages, parsed_tfrecords
from keras_dsops.catalog import indexing
from keras_dsops.records import framing, index
from keras_dsops.records.paths import resolve
from tests.support import example, finish, ids, numbered_row, start_python, write, write_shards


def read(files, **keywords):
    return ids(parsed_tfrecords(files, shuffle=False, **keywords))


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_form_passes_over_sidecars(tmp_path, monkeypatch):
    data = write_shards(tmp_path / "my [data] é", [2, 0, 3], ["GZIP", "", "ZLIB"])
    for name in ("_SUCCESS", ".DS_Store", "._part-00000-of-00003", "part-00000-of-00003.crc", "info.json", "README.md"):
        (data / name).write_text("{}")
    write(data / "_stats.pb", [b"\x08\x01"])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shards = sorted(str(path) for path in data.glob("part-*3"))
    forms = [data, f"{data}/", data / "*", data / "part-*", data / "part@3", data / "part", shards, iter(shards)]
    for files in [*forms, "~/my [data] é", "my [data] é/**/*", [data / "part-0000[012]*"]]:
        assert resolve(files) == shards
    assert read(data) == read(f"file://{data}") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("shard", "names"),
    [
        ("a.tfrecord-00000-of-00001", ["a.tfrecord", "a.tfrecord@1", "a@1.tfrecord", "a.tfrecord@*"]),
        ("a-00000-of-00001.tfrecord", ["a", "a.tfrecord", "a.tfrecord@1", "a@1.tfrecord", "a@1"]),
        ("a.tfrecord-00000-of-00001.gz", ["a.tfrecord", "a.tfrecord.gz", "a.tfrecord.gz@1", "a.tfrecord@1.gz"]),
        ("a.tfrecord.gz-00000-of-00001", ["a.tfrecord.gz", "a.tfrecord.gz@1"]),
        ("a-00000-of-00001.tfrecord.gz", ["a", "a.tfrecord", "a.tfrecord.gz", "a.tfrecord.gz@1"]),
        ("a-00000-of-00001.bin", ["a", "a@1"]),
    ],
)
def test_a_name_finds_its_shards_among_those_of_other_formats(tmp_path, shard, names):
    path = write(tmp_path / shard, [{"id": 1}], "GZIP" * ("gz" in shard))
    (tmp_path / "a-00000-of-00001.parquet").write_bytes(b"PAR1" * 9)
    (tmp_path / "a-00000-of-00002.jsonl.gz").write_bytes(gzip.compress(b'{"id": 1}\n' * 9))
    assert [resolve(tmp_path / name) for name in names] == [[str(path)]] * len(names)


def test_a_set_found_by_name_must_be_whole_and_sound(tmp_path):
    write(tmp_path / "a.tfrecord-00000-of-00002", [{"id": 1}])
    with pytest.raises(FileNotFoundError, match=r"1 of 2 are missing.*a\.tfrecord-00001-of-00002"):
        read(tmp_path / "a.tfrecord")
    write(tmp_path / "b-00001-of-00002.bin", [{"id": 1}])
    (tmp_path / "b-00000-of-00002.bin").write_bytes(b"\x07" * 40)
    with pytest.raises(ValueError, match=r"b-00000-of-00002\.bin', record 0"):
        read(tmp_path / "b")
    (tmp_path / "c-00000-of-00001.parquet").write_bytes(b"PAR1" * 9)
    with pytest.raises(ValueError, match="a Parquet file"):
        read(tmp_path / "c")


def test_weights_are_refused_with_advice_that_works(tmp_path):
    weights = {write(tmp_path / "a", [{"id": 1}]): 0.9, write(tmp_path / "b", [{"id": 2}]): 0.1}
    with pytest.raises(TypeError, match=r"not a dict.*a list.*sample_from_datasets"):
        read(weights)
    with pytest.raises(TypeError, match=r"`files` must be.*0\.9\) in a list"):
        read(list(weights.items()))
    assert read(list(weights)) == [1, 2]
    datasets = [parsed_tfrecords(path) for path in weights]
    assert sorted(ids(tf.data.Dataset.sample_from_datasets(datasets, list(weights.values())))) == [1, 2]


def test_a_set_of_paths_is_sorted(tmp_path):
    shards = sorted(map(str, write_shards(tmp_path, [1] * 12).iterdir()))
    assert resolve(set(shards)) == resolve(frozenset(shards)) == shards
    assert resolve(dict.fromkeys(shards[::-1]).keys()) == shards[::-1]


def test_an_existing_path_is_literal(tmp_path):
    write(tmp_path / "a1.tfrecord", [{"id": 1}])
    assert read(write(tmp_path / "a[1].tfrecord", [{"id": 2}])) == [2]


def test_shards_with_sidecar_names_are_read(tmp_path):
    for number, name in enumerate(["_a.tfrecord", "b.pb", "c.txt"]):
        write(tmp_path / name, [{"id": number}])
    assert read(tmp_path) == [0, 1, 2]


def test_a_damaged_shard_is_never_passed_over(tmp_path):
    write_shards(tmp_path, [2, 2])
    (tmp_path / "part-00001-of-00002").write_bytes(b"\x07" * 40)
    with pytest.raises(ValueError, match="part-00001-of-00002"):
        read(tmp_path)


def test_a_plain_file_that_starts_like_gzip(tmp_path):
    record = next(r for n in range(35_550, 35_615) if len(r := example({"id": 1, "pad": bytes(n)})) == 0x8B1F)
    assert read(write(tmp_path / "a", [record])) == [1]


def test_no_match_shows_what_is_nearby(tmp_path):
    write(tmp_path / "train" / "a.tfrecord", [])
    for files in (tmp_path / "trian" / "*", tmp_path):
        with pytest.raises(FileNotFoundError, match="'train'"):
            read(files)
    with pytest.raises(ValueError, match="no records"):
        read(tmp_path / "train")
    os.mkfifo(tmp_path / "pipe")
    for files in (tmp_path / "pipe", tmp_path / "p*"):
        with pytest.raises(ValueError, match="pipe or a device"):
            read(files)


def test_gaps_and_repeats(tmp_path):
    write_shards(tmp_path, [1, 1, 1])
    with pytest.warns(UserWarning, match="more than once"):
        assert read([tmp_path, tmp_path / "part-00000-of-00003"]) == [0, 1, 2]
    (tmp_path / ".latest").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="more than once"):
        assert read([tmp_path, tmp_path / ".latest"]) == [0, 1, 2]
    (tmp_path / "part-00001-of-00003").unlink()
    with pytest.warns(UserWarning, match="part-00001-of-00003"):
        assert read(tmp_path) == [0, 2]
    with pytest.raises(FileNotFoundError, match="part-00001-of-00003"):
        read(tmp_path / "part@3")


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], framing.scan
    monkeypatch.setattr(framing, "scan", lambda path, *rest: scanned.append(path) or scan(path, *rest))
    return scanned


def test_an_index_is_reused_until_it_is_stale_torn_or_old(tmp_path, scans, cache_directory, monkeypatch):
    file = write(tmp_path / "a", [{"id": 1}, {"id": 2}])
    assert (build_index(file), read(file), len(scans), os.listdir(tmp_path)) == (2, [1, 2], 1, ["a"])
    before = file.stat()
    time.sleep(0.02)
    write(file, [{"id": 3}, {"id": 4}])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (read(file), len(scans)) == ([3, 4], 2)
    [stored] = cache_directory.rglob("*.index")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert (read(file), len(scans)) == ([3, 4], 3)
    monkeypatch.setattr(index, "VERSION", index.VERSION + 1)
    assert (read(file), read(file), len(scans)) == ([3, 4], [3, 4], 4)


def test_large_data_is_streamed_unless_it_has_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "AUTO_INDEX_BYTES", 10)
    data = write_shards(tmp_path / "data", [3, 4])
    assert parsed_tfrecords(data).num_records is None
    with pytest.raises(TypeError, match="index=True"):
        len(parsed_tfrecords(data))
    build_index(data, beside=True)
    copy = shutil.copytree(data, tmp_path / "copy")
    assert parsed_tfrecords(copy).num_records == parsed_tfrecords(f"file://{copy}").num_records == 7
    assert read(f"file://{copy}") == list(range(7))


def test_an_unwritable_cache(tmp_path, monkeypatch):
    file = write(tmp_path / "a", [{"id": 1}])
    monkeypatch.setenv("KERAS_DSOPS_CACHE", str(file / "below-a-file"))
    with pytest.warns(UserWarning, match="KERAS_DSOPS_CACHE"):
        assert len(parsed_tfrecords(file)) == 1


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_file_that_changes_under_a_dataset(tmp_path, compression):
    file = write(tmp_path / "a", map(numbered_row, range(50)), compression)
    dataset = parsed_tfrecords(file)
    write(file, map(numbered_row, reversed(range(50))), compression)
    with pytest.raises(tf.errors.OpError, match=re.escape(f"{file}' has changed since it was indexed")):
        ids(dataset)


def test_processes_index_at_once(tmp_path, cache_directory, scans):
    write_shards(tmp_path, [200] * 20)
    script = """
import os, sys, keras_dsops
children = [pid for _ in range(4) if (pid := os.fork()) or os._exit(keras_dsops.build_index(sys.argv[1]) != 4000)]
print([os.waitpid(pid, 0)[1] for pid in children])
"""
    assert finish(start_python("-c", script, tmp_path)) == "[0, 0, 0, 0]\n"
    assert (build_index(tmp_path), scans, len(os.listdir(cache_directory / "index"))) == (4000, [], 20)


def test_progress_appears_only_when_indexing_is_slow(tmp_path, monkeypatch, capsys):
    build_index(write_shards(tmp_path / "a", [5]))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(messages, "_QUIET_SECONDS", -1)
    build_index(write_shards(tmp_path / "b", [5]))
    assert "Indexing" in capsys.readouterr().err
