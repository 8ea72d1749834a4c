"""Stores that behave as their providers document, where no emulator does."""

import contextlib
import gzip
import http.server
import itertools
import json
import pathlib
import posixpath
import re
import sys
import threading
import types
import urllib.parse

from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

_numbers = itertools.count()


def installed(monkeypatch, driver):
    """The URL of a new bucket that this class of driver serves."""
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, driver.protocol, driver)
    return f"{driver.protocol}://mock-{next(_numbers)}"


def azure(looks_per_copy=0, is_hierarchical=False):
    """A copy is empty and pending until its status has been asked that often, and fails if its source goes first."""

    class Azure(AsyncFileSystem):
        protocol, cachable = "az", False
        blobs, directories, copies = {}, set(), {}

        def _store(self, path, data):
            self.blobs[path] = data
            self.copies.pop(path, None)
            if is_hierarchical:
                self.directories.update(map(str, pathlib.PurePosixPath(path).parents))

        def _entries(self):
            implied = {str(parent) for name in self.blobs for parent in pathlib.PurePosixPath(name).parents}
            entries = {name: {"type": "directory", "size": 0} for name in implied | self.directories}
            return entries | {
                n: {"type": "file", "size": len(d), "etag": hash(d)} for n, d in self.blobs.copy().items()
            }

        async def _info(self, path, **_):
            if (name := self._strip_protocol(path)) not in (entries := self._entries()):
                raise FileNotFoundError(path)
            return entries[name] | {"name": name}

        async def _ls(self, path, detail=True, **_):
            own = self._strip_protocol(path)
            return [entry | {"name": n} for n, entry in self._entries().items() if posixpath.dirname(n) == own]

        async def _cat_file(self, path, start=None, end=None, **_):
            return self.blobs[(await self._info(path))["name"]][start:end]

        async def _put_file(self, local_path, path, **_):
            self._store(self._strip_protocol(path), pathlib.Path(local_path).read_bytes())

        async def _cp_file(self, source, destination, **_):
            source, destination = map(self._strip_protocol, (source, destination))
            self._store(destination, b"" if looks_per_copy else self.blobs[source])
            if looks_per_copy:
                self.copies[destination] = types.SimpleNamespace(source=source, status="pending", progress=0)

        async def _rm_file(self, path, **_):
            self.blobs.pop(name := self._strip_protocol(path), None)
            self.directories.discard(name)
            for copy in self.copies.values():
                copy.status = "failed" if (copy.source, copy.status) == (name, "pending") else copy.status

        def split_path(self, path):
            return *self._strip_protocol(path).split("/", 1), None

        @property
        def service_client(self):
            return self

        def get_blob_client(self, container, name):
            return contextlib.nullcontext(_Blob(self, f"{container}/{name}", looks_per_copy))

    return Azure


class _Blob:
    def __init__(self, store, path, looks_per_copy):
        self._store, self._path, self._looks_per_copy = store, path, looks_per_copy

    async def get_blob_properties(self):
        await self._store._info(self._path)
        copy = self._store.copies.get(self._path, types.SimpleNamespace(status=None, progress=None))
        if copy.status == "pending":
            copy.progress += 1
            if copy.progress > self._looks_per_copy:
                copy.status, self._store.blobs[self._path] = "success", self._store.blobs[copy.source]
        return types.SimpleNamespace(copy=copy)

    async def download_blob(self, offset, length, **_):
        return types.SimpleNamespace(readall=lambda: self._store._cat_file(self._path, offset, offset + length))


def reading_ahead():
    """As the driver of `hf://`, it has only files, which fill a buffer. `fetched` has the size of each request."""

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            Hub.fetched.append(len(data := MemoryFileSystem.store[self.path].getvalue()[start:end]))
            return data

    class Hub(MemoryFileSystem):
        protocol, cachable, fetched = "hub", False, []
        cat_file = AbstractFileSystem.cat_file

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hub://"))

        def _open(self, path, mode="rb", **options):
            return File(self, path) if mode == "rb" else super()._open(path, mode, **options)

    return Hub


@contextlib.contextmanager
def transcoding_gcs(objects):
    """Serves the bucket `b`, whose objects were uploaded with `Content-Encoding: gzip`. Yields its address."""
    stored = {name: gzip.compress(data) for name, data in objects.items()}

    def about(name):
        return {"name": name, "bucket": "b", "size": len(stored[name]), "generation": "1", "contentEncoding": "gzip"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send(self, status, body, headers=()):
            self.send_response(status)
            for name, value in (("Content-Length", len(body)), *headers):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            name = urllib.parse.unquote(url.path.partition("/o/")[2])
            prefix = dict(urllib.parse.parse_qsl(url.query)).get("prefix", "")
            if not name:
                self.send(200, json.dumps({"items": [about(n) for n in stored if n.startswith(prefix)]}).encode())
            elif name not in stored:
                self.send(404, b"{}")
            elif "alt=media" not in url.query:
                self.send(200, json.dumps(about(name)).encode())
            elif "gzip" not in self.headers.get("Accept-Encoding", ""):
                self.send(200, objects[name])
            else:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                self.send(206, stored[name][first : last + 1], [("Content-Encoding", "gzip")])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
