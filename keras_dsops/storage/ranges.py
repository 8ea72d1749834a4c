"""Makes each driver fetch one range of an object's bytes as they are stored, and nothing more."""

import asyncio
import contextvars
from typing import Any

_wanted = contextvars.ContextVar[range]("wanted", default=range(0))


class BadAnswer(OSError):
    """A store did not do as it was asked. The text is this package's own, so it holds no secret."""


async def read(driver: Any, provider: str | None, url: str, wanted: range) -> bytes:
    """It runs in a task of its own, so the driver's hooks see which range that task wants."""
    from fsspec import AbstractFileSystem

    _wanted.set(wanted)
    if provider == "s3":
        client = await driver.set_session()
        client.meta.events.register("after-call.s3.GetObject", _check_s3_answer, unique_id=__name__)
    if provider == "azure":
        data = await _read_blob(driver, url, wanted)
    elif getattr(type(getattr(driver, "sync_fs", None)), "cat_file", None) is AbstractFileSystem.cat_file:
        data = await asyncio.to_thread(_read_unbuffered, driver.sync_fs, url, wanted)
    else:
        data = await driver._cat_file(url, start=wanted.start, end=wanted.stop)
    _check_answer(len(data), is_whole_object=False)
    return data


async def _read_blob(driver: Any, url: str, wanted: range) -> bytes:
    """adlfs lets Azure's client unpack a blob that has a `Content-Encoding`, which fails for a part of one."""
    container, name, version = driver.split_path(url)
    async with driver.service_client.get_blob_client(container, name) as blob:
        download = await blob.download_blob(wanted.start, len(wanted), version_id=version, decompress=False)
        return await download.readall()


def _read_unbuffered(file_system: Any, url: str, wanted: range) -> bytes:
    """fsspec's own `cat_file` reads 5 MiB ahead."""
    from fsspec.caching import BaseCache
    from fsspec.spec import AbstractBufferedFile

    with file_system.open(url, "rb") as file:
        if isinstance(file, AbstractBufferedFile):
            file.cache = BaseCache(file.blocksize, file._fetch_range, file.size)
        file.seek(wanted.start)
        return file.read(len(wanted))


def _check_answer(size: int | None, is_whole_object: bool) -> None:
    """Hooks call it before the body is read, since a whole object may not fit in memory."""
    wanted = _wanted.get()
    if (size or 0) > len(wanted) or (is_whole_object and (wanted.start or size is None)):
        raise BadAnswer("the server sends whole files when it is asked for a range; download the file, or serve ranges")


def _check_s3_answer(parsed: dict[str, Any], **_: Any) -> None:
    if "Body" in parsed and _wanted.get():
        try:
            _check_answer(parsed.get("ContentLength"), "ContentRange" not in parsed)
        except BadAnswer:
            parsed["Body"].close()
            raise


def session_settings(is_gcs: bool) -> dict[str, Any]:
    """For the drivers that use aiohttp."""
    import aiohttp

    async def before_request(_session: Any, _context: Any, request: Any) -> None:
        # Unless the client takes gzip, GCS unpacks an object that is stored so, and then ignores the range.
        request.headers["Accept-Encoding"] = "gzip" if is_gcs and "Range" in request.headers else "identity"

    async def after_headers(_session: Any, _context: Any, request: Any) -> None:
        if "Range" in request.headers and _wanted.get() and (answer := request.response).ok:
            try:
                _check_answer(answer.content_length, answer.status != 206)
            except BadAnswer:
                answer.close()
                raise

    hooks = aiohttp.TraceConfig()
    hooks.on_request_start.append(before_request)
    hooks.on_request_end.append(after_headers)
    return {"auto_decompress": False, "trace_configs": [hooks]}
