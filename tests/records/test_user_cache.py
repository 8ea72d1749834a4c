"""The user's cache directory is private and bounded, and no read depends on it."""

import os
import resource
import signal
import stat

import pytest

from keras_dsops import build_index, parsed_tfrecords
from tests.support.datasets import ids
from tests.support.records import write


def with_columns(path, name="id", first=0):
    if not path.exists() or first:
        write(path, [{"id": number, "a": 1, "b": 2} for number in range(first, first + 500)])
    return parsed_tfrecords(path, inputs="id", where=lambda f: f[name] >= 0)


def stored(cache_directory, suffix):
    return set(cache_directory.rglob(f"*.{suffix}"))


def test_only_the_user_can_read_what_is_cached(tmp_path, cache_directory):
    path = write(tmp_path / "a", [{"email": b"ann@example.org"}] * 3)
    parsed_tfrecords(path, where=lambda f: f["email"] != "", cache=tmp_path / "cache")
    files = [file for root in (cache_directory, tmp_path / "cache") for file in root.rglob("*") if file.is_file()]
    assert sum(b"ann@example.org" in file.read_bytes() for file in files) == 2
    assert {stat.S_IMODE(file.stat().st_mode) for file in files if file.stat().st_size} == {0o600}


def test_columns_go_when_their_data_does(tmp_path, cache_directory):
    with_columns(tmp_path / "gone"), with_columns(tmp_path / "changed", "a")
    outdated = stored(cache_directory, "column")
    (theirs := cache_directory / "columns" / "mine.txt").write_text("mine")
    (tmp_path / "gone").unlink()
    with_columns(tmp_path / "changed", first=1000)
    assert len(left := stored(cache_directory, "column")) == 1 and not left & outdated and theirs.exists()


def test_the_least_recently_used_columns_go_first(tmp_path, cache_directory, monkeypatch):
    files = []
    for age, name in enumerate("abc"):
        with_columns(tmp_path / name)
        [newest] = stored(cache_directory, "column") - set(files)
        os.utime(newest, (age, age))
        files.append(newest)
    size = sum(file.stat().st_size for file in cache_directory.rglob("*") if file.is_file())
    monkeypatch.setenv("KERAS_DSOPS_CACHE_BYTES", str(size + 100))
    with_columns(tmp_path / "a"), with_columns(tmp_path / "c", "a")
    assert [file.exists() for file in files] == [True, False, True]


def test_the_bound_spares_what_is_in_use_and_the_indexes_of_data_that_exists(tmp_path, cache_directory, monkeypatch):
    with_columns(tmp_path / "here"), with_columns(tmp_path / "gone")
    (tmp_path / "gone").unlink()
    monkeypatch.setenv("KERAS_DSOPS_CACHE_BYTES", "0")
    assert len(ids(with_columns(tmp_path / "new"))) == 500
    assert (len(stored(cache_directory, "index")), len(stored(cache_directory, "column"))) == (2, 1)


def test_the_command_lists_and_clears(tmp_path, cache_directory, command):
    dataset = with_columns(tmp_path / "[red]a" / "1")
    build_index(write(tmp_path / "b" / "1", [{"id": 1}]))
    (tmp_path / "b" / "1").unlink()
    (theirs := cache_directory / "index" / "notes.index").write_text("mine")
    data = command("cache", "--json")["data"]
    assert [(each["directory"], each["files_gone"], bool(each["column_bytes"])) for each in data] == [
        (str(tmp_path / "[red]a"), 0, True),
        (str(tmp_path / "b"), 1, False),
    ]
    assert "[red]a" in command("cache") and "Freed" in command("cache", "--clear")
    assert [file for file in cache_directory.rglob("*") if file.is_file()] == [theirs]
    assert dataset.column("id").tolist() == list(range(500))


def test_a_full_cache_directory_stops_no_read(tmp_path):
    path = write(tmp_path / "a", [{"id": number, "y": number // 250} for number in range(500)], "GZIP")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.warns(UserWarning, match="Cannot save"):
            found = ids(parsed_tfrecords(path, label="y", where=lambda f: f["id"] < 300))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(found) == list(range(300))
