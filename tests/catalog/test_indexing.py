"""When an index is built, kept and trusted."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_dsops import DataError, build_index, messages
from keras_dsops.catalog import indexing
from keras_dsops.records import framing, index, index_store
from tests.support.core import ids, ids_in, open_core
from tests.support.processes import finish, start_python
from tests.support.records import numbered_row, write, write_shards


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], framing.scan
    monkeypatch.setattr(framing, "scan", lambda path, *rest, **more: scanned.append(path) or scan(path, *rest, **more))
    return scanned


def test_an_index_is_reused_until_it_is_stale_torn_or_old(tmp_path, scans, cache_directory, monkeypatch):
    file = write(tmp_path / "a", [{"id": 1}, {"id": 2}])
    assert (build_index(file), ids_in(file), len(scans), os.listdir(tmp_path)) == (2, [1, 2], 1, ["a"])
    before = file.stat()
    time.sleep(0.02)
    write(file, [{"id": 3}, {"id": 4}])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (ids_in(file), len(scans)) == ([3, 4], 2)
    [stored] = cache_directory.rglob("*.index")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert (ids_in(file), len(scans)) == ([3, 4], 3)
    monkeypatch.setattr(index, "VERSION", index.VERSION + 1)
    assert (ids_in(file), ids_in(file), len(scans)) == ([3, 4], [3, 4], 4)


def test_large_data_is_indexed_too_and_says_once_how_to_skip_that(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "AUTO_INDEX_BYTES", 10)
    data = write_shards(tmp_path / "data", [3, 4])
    with pytest.warns(UserWarning, match="Indexing .* pass `index=False`") as notices:
        assert [open_core(data).num_records for _ in range(2)] == [7, 7]
    assert len(notices) == 1
    build_index(data, beside=True)
    copy = shutil.copytree(data, tmp_path / "copy")
    assert open_core(copy).num_records == open_core(f"file://{copy}").num_records == 7
    assert ids_in(f"file://{copy}") == list(range(7))


def test_an_unwritable_cache(tmp_path, monkeypatch):
    file = write(tmp_path / "a", [{"id": 1}])
    monkeypatch.setenv("KERAS_DSOPS_CACHE", str(file / "below-a-file"))
    with pytest.warns(UserWarning, match="KERAS_DSOPS_CACHE"):
        assert open_core(file).steps == 1


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_file_that_changes_under_a_dataset(tmp_path, compression):
    file = write(tmp_path / "a", map(numbered_row, range(50)), compression)
    dataset = open_core(file)
    write(file, map(numbered_row, reversed(range(50))), compression)
    with pytest.raises(DataError, match=re.escape(f"{file}' has changed since it was indexed")):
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


def test_a_file_that_another_process_is_indexing_is_left_to_it(tmp_path, scans):
    paths = sorted(map(str, write_shards(tmp_path, [5, 6, 7]).iterdir()))
    [index] = indexing.scan_files(paths[:1], "")
    scans.clear()
    with ThreadPoolExecutor() as pool:
        with index_store.claim(paths[0], 0):
            building = pool.submit(build_index, paths)
            while not all(index_store.load(path, beside=False) for path in paths[1:]) and not building.done():
                time.sleep(0.01)
            index_store.save(index, beside=False)
        assert building.result() == 18 and sorted(scans) == paths[1:]


def test_a_process_that_has_stalled_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_PATIENCE_SECONDS", 0.1)
    with index_store.claim(str(path := write(tmp_path / "a", [{"id": 1}])), 0):
        assert build_index(path) == 1


def test_an_index_of_the_first_release_is_rebuilt(tmp_path, scans):
    files = write_shards(tmp_path, [5])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "VERSION", 1)
        build_index(files, beside=True)
    assert [open_core(files).num_records for _ in range(2)] == [5, 5] and len(scans) == 2
