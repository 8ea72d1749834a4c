"""A web server that misbehaves, reached by the drivers for HTTP and for S3."""

import asyncio
import collections
import json
import os
import signal
import time
import traceback
import tracemalloc

import fsspec
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.file_server import FileServer
from keras_dsops import Schema, build_index, parsed_tfrecords, storage, verify, write_tfrecords
from keras_dsops.callbacks import Resume
from keras_dsops.storage import drivers, requests
from tests.support.datasets import ids
from tests.support.mock_stores import transcoding_gcs
from tests.support.models import Regressor, compiled
from tests.support.processes import free_port, start_python
from tests.support.records import write_shards
from tests.support.stores import go_offline

FAULTS = ["throttle", 429, 500, "reset", "cut", "short", "stall"]
FIRST = "data/part-00000-of-00002"
SIGNATURE = "?X-Amz-Credential=id%2F20&X-Amz-Signature=hush"


@pytest.fixture
def server(tmp_path, monkeypatch):
    go_offline()
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0.001)
    write_shards(tmp_path / "data", [300, 130], ["", "GZIP"])
    with FileServer(tmp_path) as running:
        impatient = {"read_timeout": 0.5}
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": running.url, "config_kwargs": impatient})
        yield running


def impatient(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"timeout": 0.5})


def test_files_directories_and_globs(server, tmp_path):
    expected = ids(parsed_tfrecords(tmp_path / "data", seed=0))
    listed = [f"{server.url}/data/{path.name}" for path in sorted((tmp_path / "data").iterdir())]
    for files in (listed, *(f"{server.url}/data{rest}" for rest in ("", "/", "/part-*", "/part@2"))):
        assert ids(parsed_tfrecords(files, seed=0, index=True)) == expected
    with pytest.raises(FileNotFoundError, match="Did you mean 'data'"):
        parsed_tfrecords(f"{server.url}/date")
    with pytest.raises(PermissionError, match="can only be read"):
        write_tfrecords(f"{server.url}/new", [{"id": 1}])


@pytest.mark.parametrize(
    ("scheme", "fault"),
    [*(("http", fault) for fault in FAULTS), *(("s3", fault) for fault in FAULTS if isinstance(fault, str))],
)
def test_a_fault_that_passes_changes_nothing(server, monkeypatch, scheme, fault):
    impatient(monkeypatch)
    counts = collections.Counter()

    def at_first(method, path):
        counts[method, path] += 1
        return fault if counts[method, path] <= (1 if fault == "stall" or scheme == "s3" else 2) else None

    files = f"{server.url}/data" if scheme == "http" else "s3://data"
    for index in (False, True):
        server.fault = at_first if index else lambda *_: None
        dataset = parsed_tfrecords(files, index=index)
        counts.clear()
        server.fault = at_first
        assert sorted(ids(dataset)) == list(range(430)) and max(counts.values()) > 1


@pytest.mark.parametrize("fault", [*FAULTS, 403, "no ranges"])
def test_a_fault_that_lasts_is_an_error_that_names_the_object(server, monkeypatch, fault):
    impatient(monkeypatch)
    url = f"{server.url}/{FIRST}"
    dataset = parsed_tfrecords(url, index=True, shuffle=False)
    server.fault = lambda *_: fault
    server.requests.clear()
    with pytest.raises(OSError, match=url):
        storage.read_file(url, 5, 100)
    assert len(server.requests) <= 4 * requests.ATTEMPTS + 1  # aiohttp itself repeats a request after a reset.
    if fault != "no ranges":  # The epoch asks for the whole file.
        with pytest.raises(tf.errors.OpError, match=url):
            ids(dataset)


def test_a_driver_that_never_gives_up_is_stopped(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
    dataset = parsed_tfrecords(f"s3://{FIRST}", index=True)
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    server.fault = lambda *_: "stall"
    with pytest.raises(tf.errors.OpError, match=f"s3://{FIRST}.*TimeoutError"):
        ids(dataset)


def test_no_server_is_not_taken_for_no_file(server):
    with pytest.raises(OSError, match=r"/a' failed .*(Cannot connect|refused)"):
        parsed_tfrecords(f"http://127.0.0.1:{free_port()}/a")


def test_a_fault_on_the_index_does_not_switch_to_streaming(server, tmp_path):
    build_index(tmp_path / "data", beside=True)
    server.fault = lambda _, path: 500 if path.endswith(".index") else None
    with pytest.raises(OSError, match=r"\.index' failed"):
        parsed_tfrecords(f"{server.url}/data")


@pytest.mark.parametrize(
    "statement",
    ["verify(files)", "list(dataset)", "list(dataset.map(lambda x, y: x))", "model.fit(dataset, verbose=0)"],
)
def test_ctrl_c_is_heard_while_the_server_is_silent(server, statement):
    script = f"""
import signal, sys, keras
from keras_dsops import parsed_tfrecords, verify
signal.signal(signal.SIGINT, signal.default_int_handler)
dataset = parsed_tfrecords(files := sys.argv[1], inputs="x", label="y", index=True)
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
print(flush=True), input()
{statement}
"""
    process = start_python("-c", script, f"{server.url}/data")
    try:
        process.stdout.readline()
        stalled = []
        server.fault = lambda method, path: (
            (stalled.append(path) or "stall") if method == "GET" and "part" in path else None
        )
        print(file=process.stdin, flush=True)
        while not stalled and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        # Left alone, the requests would go on for minutes.
        assert "KeyboardInterrupt" in process.communicate(timeout=25)[1]
    finally:
        process.kill()


def signed(server, name=FIRST, signature=SIGNATURE):
    return f"{server.url.replace('//', '//me:hush@')}/{name}{signature}"


def test_secrets_reach_the_server_and_nothing_else(server, tmp_path, cache_directory, command):
    server.fault = lambda method, path: None if method == "GET" and path.startswith(f"/{FIRST}?") else 403

    def fit(signature, epochs):
        dataset = parsed_tfrecords(signed(server, FIRST, signature), label="y", index=True, cache=tmp_path / "columns")
        callbacks = [Resume(tmp_path / "saved", dataset)]
        return dataset, compiled(Regressor()).fit(dataset, epochs=epochs, callbacks=callbacks, verbose=0).epoch

    dataset, _ = fit(SIGNATURE, 1)
    assert all(path.endswith(SIGNATURE) and login for _, path, login in server.requests if path.startswith(f"/{FIRST}"))
    assert fit(f"{SIGNATURE}-renewed", 2)[1] == [1]
    shown = [dataset.describe(), json.dumps(dataset.get_position())]
    shown += [command(name, signed(server)) for name in ("inspect", "head", "index", "verify")]
    stored = [path for directory in (cache_directory, tmp_path) for path in directory.rglob("*") if path.is_file()]
    assert "hush" not in "".join([*shown, *map(str, stored)])
    assert not any(b"hush" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("fault", [403, 404, 500, "reset", "cut"])
def test_errors_hold_no_secret(server, command, fault):
    dataset = parsed_tfrecords(url := signed(server), index=True)
    server.fault = lambda *_: fault
    calls = [lambda: ids(dataset), lambda: verify(url), lambda: verify({url: 1}), lambda: verify([[url]])]
    for call in [*calls, lambda: parsed_tfrecords(url, cache=url)]:
        with pytest.raises((OSError, TypeError, ValueError, tf.errors.OpError)) as caught:
            call()
        assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert FIRST in (output := command("verify", url, status=1)) and "hush" not in output


def test_urls_that_differ_only_in_their_query(server):
    with pytest.raises(ValueError, match="end each with a name of its own"):
        verify([signed(server, FIRST, f"?id={number}") for number in range(2)])
    assert build_index([signed(server, FIRST, f"?id={number}#{number}") for number in range(2)]) == 600


@pytest.mark.parametrize(
    ("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure"), ("abfss", "azure"), ("https", "http")]
)
def test_a_missing_driver_names_its_extra(monkeypatch, command, scheme, extra):
    monkeypatch.setattr(drivers, "_failure_to_import", lambda _: ImportError())
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        parsed_tfrecords(f"{scheme}://localhost/a")
    assert f"`{extra}` extra" in command("inspect", f"{scheme}://localhost/a", status=1)


@pytest.mark.parametrize("scheme", ["s4", "ram"])
def test_an_unknown_scheme(scheme):
    with pytest.raises(ValueError, match="no known file system"):
        parsed_tfrecords(f"{scheme}://bucket/a")


@pytest.mark.parametrize(
    "spelling",
    [
        "http://me:a/hush@{host}/{name}",
        "http://me:a?hush@{host}/{name}",
        "http://me:a#hush@{host}/{name}",
        "http://me:a@hush@{host}/{name}",
        "http://me:hush'\"@{host}/{name}",
        "http://hush@{host}/{name}",
        "http://{host}/{name}?signature=a'hush",
        'http://{host}/{name}?signature=a b"hush',
        "HTTP://me:hush@{host}/{name}",
        "http:/me:hush@{host}/{name}",
        "http://me:hush@{host}:port/{name}",
        "s3://key:a/hush@{name}",
        "s3://key:hush@{name}",
        "s3://{name}?X-Amz-Signature=hush",
        "s4://key:hush@{name}",
    ],
)
def test_no_spelling_of_a_secret_reaches_a_message(server, command, spelling):
    url = spelling.format(host=server.url.removeprefix("http://"), name=FIRST)
    for status in (403, 418):
        server.fault = lambda *_, status=status: status
        for call in (verify, lambda url: write_tfrecords(url, [{"id": 1}]), Schema.load):
            with pytest.raises((OSError, ValueError)) as caught:
                call(url)
            assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert "hush" not in command("inspect", url, status=1)


@pytest.mark.parametrize("status", [400, 403, 404, 410])
def test_a_server_that_refuses_to_look_for_an_index_or_schema_still_serves_its_file(server, status):
    server.fault = lambda _, path: None if path == f"/{FIRST}" else status
    assert sorted(ids(parsed_tfrecords(f"{server.url}/{FIRST}"))) == list(range(300))


def test_the_pause_that_a_server_asks_for_is_kept(server, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    server.fault = lambda *_: None if any(pauses) else (429, "7")
    url = f"{server.url}/{FIRST}"
    assert storage.exists(url) and 7 <= max(pauses) < 8
    server.fault = lambda *_: (503, "Fri, 01 Jan 2100 00:00:00 GMT")
    with pytest.raises(OSError, match="503 Service Unavailable, with a wait of"):
        storage.exists(url)


def test_a_proxy_is_used(server, monkeypatch):
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    assert sorted(ids(parsed_tfrecords(f"http://127.0.0.1:{free_port()}/{FIRST}"))) == list(range(300))


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_server_that_ignores_ranges_is_refused_before_its_answer_is_read(server, tmp_path, scheme):
    url = f"{server.url}/{FIRST}" if scheme == "http" else f"s3://{FIRST}"
    os.truncate(tmp_path / FIRST, 2**28)
    storage.read_file(url, size=1)
    server.fault = lambda *_: "no ranges"
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match="sends whole files"):
            parsed_tfrecords(url)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_objects_that_were_compressed_on_their_way_into_gcs(server, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(900, 30, 100), dtype="uint8")
    write_tfrecords(tmp_path / "set" / "a", {"pixels": pixels})
    objects = {path.name: path.read_bytes() for path in (tmp_path / "set").iterdir() if path.is_file()}
    with transcoding_gcs(objects) as address:
        monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": address, "token": "anon", "project": "made-up"})
        for index in (False, True):
            [batch] = parsed_tfrecords("gs://b/a", inputs="pixels", shuffle=False, batch_size=900, index=index)
            np.testing.assert_array_equal(batch, pixels, strict=True)


def test_a_file_system_that_is_not_asynchronous():
    write_tfrecords("memory://data/a", [{"id": 1}, {"id": 2}], records_per_shard=1)
    assert ids(parsed_tfrecords("memory://data/a", shuffle=False)) == [1, 2]
