"""Real servers for the protocols of object stores, on localhost. They count what they are asked and what they send."""

import base64
import contextlib
import itertools
import logging
import os
import shutil
import subprocess
import threading

import fsspec
import pytest

from benchmarks.confined import is_confined
from benchmarks.file_server import OFFLINE
from tests.support.processes import free_port

_numbers = itertools.count()


def go_offline():
    """Call before any cloud client is imported."""
    if not is_confined():
        pytest.skip("cloud clients run only in a network namespace that has nothing but loopback")
    os.environ.update(OFFLINE)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)


class S3Server:
    """moto. `before(method, path)` is called for each request, and may return a status to fail it with."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self._app, self.before, self._lock = create_backend_app("s3"), lambda method, path: None, threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.bytes_by_key = [], {}

    @property
    def bytes(self):
        return sum(self.bytes_by_key.values())

    def put(self, url, data):
        """Without a request, which for thousands of objects saves most of a test's time."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(*url.removeprefix("s3://").split("/", 1), data)

    def _answer(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path, environ["QUERY_STRING"]))
        if status := self.before(method, path):
            start_response(f"{status} Refused", [("Content-Length", "0"), ("Connection", "close")])
            return []
        with self._lock:  # moto's buckets are not safe among threads.
            body = b"".join(self._app(environ, start_response))
            key = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
            self.bytes_by_key[key] = self.bytes_by_key.get(key, 0) + len(body)
        return [body]


@contextlib.contextmanager
def running_s3():
    go_offline()
    s3 = S3Server()
    threading.Thread(target=s3.server.serve_forever, args=(0.02,), daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = s3.url
    fsspec.config.conf["s3"] = {"endpoint_url": s3.url}
    try:
        yield s3
    finally:
        s3.server.shutdown()


@contextlib.contextmanager
def running_gcs():
    go_offline()
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", port := free_port(), in_memory=True)
    server.start()
    fsspec.config.conf["gs"] = {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "made-up"}
    try:
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def running_azure():
    go_offline()
    if not shutil.which("azurite-blob"):
        pytest.skip("needs `azurite-blob`, from the npm package `azurite`, on the PATH")
    port, key = free_port(), base64.b64encode(b"made-up key").decode()
    options = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent", "--blobPort", port]
    env = os.environ | {"AZURITE_ACCOUNTS": f"madeup:{key}"}
    with subprocess.Popen(["azurite-blob", *map(str, options)], env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("listens" in line for line in server.stdout)
            account = f"AccountName=madeup;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/madeup"
            fsspec.config.conf["abfs"] = {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}
            yield
        finally:
            server.kill()


def client(url):
    """fsspec's own view of a store, as the oracle."""
    return fsspec.url_to_fs(url, use_listings_cache=False)[0]


def new_bucket(scheme):
    url = f"{scheme}://bucket-{next(_numbers)}"
    if scheme == "gs":  # The emulator takes only the plain form of this request.
        client(url).call("POST", "b", json={"name": url.removeprefix("gs://")})
    else:
        client(url).mkdir(url)
    return url


def upload(directory, url):
    """As a user's copying tool would."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    client(url).pipe({f"{url}/{path.relative_to(directory)}": path.read_bytes() for path in files})
    return url


def contents(url):
    return {name.partition("/")[2]: client(url).cat_file(name) for name in client(url).find(url)}
