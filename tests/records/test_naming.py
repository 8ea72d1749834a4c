"""The `files` argument."""

import gzip
import os

import pytest

from keras_dsops import mix, parsed_tfrecords, storage
from keras_dsops.records.naming import resolve
from tests.support.datasets import ids, ids_in
from tests.support.records import example, write, write_shards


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
    assert ids_in(data) == ids_in(f"file://{data}") == [0, 1, 2, 3, 4]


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
        ids_in(tmp_path / "a.tfrecord")
    write(tmp_path / "b-00001-of-00002.bin", [{"id": 1}])
    (tmp_path / "b-00000-of-00002.bin").write_bytes(b"\x07" * 40)
    with pytest.raises(ValueError, match=r"b-00000-of-00002\.bin', record 0"):
        ids_in(tmp_path / "b")
    (tmp_path / "c-00000-of-00001.parquet").write_bytes(b"PAR1" * 9)
    with pytest.raises(ValueError, match="a Parquet file"):
        ids_in(tmp_path / "c")


def test_weights_are_refused_with_advice_that_works(tmp_path):
    weights = {write(tmp_path / "a", [{"id": 1}]): 0.9, write(tmp_path / "b", [{"id": 2}]): 0.1}
    with pytest.raises(TypeError, match=r"not a dict.*a list.*mix"):
        ids_in(weights)
    with pytest.raises(TypeError, match=r"`files` must be.*a tuple in a list"):
        ids_in(list(weights.items()))
    assert ids_in(list(weights)) == [1, 2]
    datasets = [parsed_tfrecords(path) for path in weights]
    assert ids(mix(datasets, list(weights.values()), steps=5)).count(2) == 16


def test_a_set_of_paths_is_sorted(tmp_path):
    shards = sorted(map(str, write_shards(tmp_path, [1] * 12).iterdir()))
    assert resolve(set(shards)) == resolve(frozenset(shards)) == shards
    assert resolve(dict.fromkeys(shards[::-1]).keys()) == shards[::-1]


def test_an_existing_path_is_literal(tmp_path):
    write(tmp_path / "a1.tfrecord", [{"id": 1}])
    assert ids_in(write(tmp_path / "a[1].tfrecord", [{"id": 2}])) == [2]


def test_shards_with_sidecar_names_are_read(tmp_path):
    for number, name in enumerate(["_a.tfrecord", "b.pb", "c.txt"]):
        write(tmp_path / name, [{"id": number}])
    assert ids_in(tmp_path) == [0, 1, 2]


def test_a_damaged_shard_is_never_passed_over(tmp_path):
    write_shards(tmp_path, [2, 2])
    (tmp_path / "part-00001-of-00002").write_bytes(b"\x07" * 40)
    with pytest.raises(ValueError, match="part-00001-of-00002"):
        ids_in(tmp_path)


def test_a_plain_file_that_starts_like_gzip(tmp_path):
    record = next(r for n in range(35_550, 35_615) if len(r := example({"id": 1, "pad": bytes(n)})) == 0x8B1F)
    assert ids_in(write(tmp_path / "a", [record])) == [1]


def test_no_match_shows_what_is_nearby(tmp_path):
    write(tmp_path / "train" / "a.tfrecord", [])
    for files in (tmp_path / "trian" / "*", tmp_path):
        with pytest.raises(FileNotFoundError, match="'train'"):
            ids_in(files)
    with pytest.raises(ValueError, match="no records"):
        ids_in(tmp_path / "train")
    os.mkfifo(tmp_path / "pipe")
    for files in (tmp_path / "pipe", tmp_path / "p*"):
        with pytest.raises(ValueError, match="pipe or a device"):
            ids_in(files)


def test_a_file_that_is_named_twice_is_read_once(tmp_path):
    write_shards(tmp_path, [1, 1, 1])
    assert ids_in([tmp_path, tmp_path / "part-00000-of-00003"]) == [0, 1, 2]
    (tmp_path / ".latest").symlink_to(tmp_path)
    assert ids_in([tmp_path, tmp_path / ".latest"]) == [0, 1, 2]


def test_a_glob_lists_only_the_directories_that_can_match(tmp_path, monkeypatch):
    for name in ("a1/x/1", "a2/x/2", "a2/y/3", "b/x/4", ".a3/x/5", "a1/x/.6"):
        write(tmp_path / name, [])
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(os.path.relpath(path, tmp_path)) or scandir(path))
    monkeypatch.chdir(tmp_path)
    assert storage.glob("*a?/x/*") == ["a1/x/1", "a2/x/2"] and listed == [".", "a1", "a1/x", "a2", "a2/x"]
    assert storage.glob("**/[34]") == ["a2/y/3", "b/x/4"] and storage.glob(".a**/x/*") == [".a3/x/5"]
    for files in ("a2/y", "a2/y/*"):
        listed.clear()
        assert resolve(files) == [str(tmp_path / "a2/y/3")] and listed == ["a2/y"]
