"""An object store that several processes share. A request costs a fraction of one to moto.

It promises what S3 promises and no more: an object appears whole, and there are no directories, renames or locks.
Its URLs start with `objects://`, and each object is a file in the directory that TEST_OBJECTS names.
"""

import os
import pathlib
import urllib.parse
import uuid

import fsspec
from fsspec.asyn import AsyncFileSystem


def _directory_of(key):
    return os.path.join(os.environ["TEST_OBJECTS"], key.partition("/")[0])


def _file_of(key):
    return os.path.join(_directory_of(key), urllib.parse.quote(key, safe=""))


def _keys_below(prefix):
    keys = map(urllib.parse.unquote, os.listdir(_directory_of(prefix)))
    return [key for key in keys if key.startswith(f"{prefix}/")]


def _entry(key):
    """`None` if there is no such object."""
    try:
        found = os.stat(_file_of(key))
    except FileNotFoundError:
        return None
    return {"name": key, "type": "file", "size": found.st_size, "ETag": f"{found.st_ino}-{found.st_mtime_ns}"}


def _prefix_entry(prefix):
    return {"name": prefix, "type": "directory", "size": 0}


class SharedStore(AsyncFileSystem):
    protocol = "objects"

    async def _mkdir(self, path, **_):
        os.makedirs(_directory_of(self._strip_protocol(path)), exist_ok=True)

    async def _info(self, path, **_):
        if entry := _entry(key := self._strip_protocol(path)):
            return entry
        if "/" in key and not _keys_below(key):
            raise FileNotFoundError(path)
        return _prefix_entry(key)

    async def _ls(self, path, detail=True, **_):
        prefix, entries = self._strip_protocol(path), {}
        for key in _keys_below(prefix):
            name, is_deeper, _ = key.removeprefix(f"{prefix}/").partition("/")
            entries[name] = _prefix_entry(f"{prefix}/{name}") if is_deeper else _entry(key)
        return [entry if detail else entry["name"] for entry in entries.values() if entry]

    async def _cat_file(self, path, start=None, end=None, **_):
        with open(_file_of(self._strip_protocol(path)), "rb") as file:
            return file.read()[start:end]

    async def _pipe_file(self, path, value, **_):
        with open(upload := os.path.join(os.environ["TEST_OBJECTS"], uuid.uuid4().hex), "wb") as file:
            file.write(value)
        os.replace(upload, _file_of(self._strip_protocol(path)))

    async def _put_file(self, local_path, path, **_):
        await self._pipe_file(path, pathlib.Path(local_path).read_bytes())

    async def _cp_file(self, source, destination, **_):
        await self._pipe_file(destination, await self._cat_file(source))

    async def _rm_file(self, path, **_):
        pathlib.Path(_file_of(self._strip_protocol(path))).unlink(missing_ok=True)


def register():
    fsspec.register_implementation(SharedStore.protocol, SharedStore, clobber=True)
