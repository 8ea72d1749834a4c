"""One request to a store: tried again within a bound, and with errors that name the object and no secret.

Requests run on fsspec's event loop, so that many can be under way without a thread for each, and can be cancelled.
"""

import asyncio
import errno
import functools
import re
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from keras_dsops import threads
from keras_dsops.storage.drivers import REQUESTS_AT_ONCE, driver_for, is_in_bucket
from keras_dsops.storage.paths import for_driver, is_on_web

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
PATIENCE_SECONDS = 300.0

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_SECRETS = re.compile(r"""\?[^\s'"]+|(?<=//)[^\s/]*@""")

_Result = TypeVar("_Result")
Request = Callable[[Any, str], Awaitable[_Result]]  # It gets the driver, and the URL with its secrets.


class ShortAnswer(OSError):
    """No driver notices that it got fewer bytes than it asked for."""


def start(path: str, request: Request[_Result], is_brief: bool = True) -> Future[_Result]:
    """A request that `is_brief` has a deadline. Any other, such as an upload, ends only if the store falls silent."""
    from fsspec.asyn import get_loop

    try:
        driver = driver_for(path)
    except Exception as error:
        raise _named(path, error) from None
    return asyncio.run_coroutine_threadsafe(_persist(path, driver, request, is_brief), get_loop())


def run(path: str, request: Request[_Result], is_brief: bool = True) -> _Result:
    return threads.wait_for(start(path, request, is_brief))


@functools.cache
def _slots(_loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(REQUESTS_AT_ONCE)


async def _persist(path: str, driver: Any, request: Request[_Result], is_brief: bool) -> _Result:
    async with _slots(asyncio.get_running_loop()):
        try:
            async with asyncio.timeout(PATIENCE_SECONDS if is_brief else None):
                for attempt in range(ATTEMPTS - 1):
                    try:
                        return await request(driver, for_driver(path))
                    except Exception as error:
                        if not _may_pass(path, _root(error)):
                            raise
                    # Uneven, so that requests that were throttled together do not come back together.
                    await asyncio.sleep(FIRST_PAUSE_SECONDS * 2**attempt * secrets.SystemRandom().uniform(0.5, 1.5))
                return await request(driver, for_driver(path))
        except Exception as error:
            failure = _named(path, _root(error))
    raise failure  # Out here, it does not refer to the driver's error, which quotes the whole URL.


def _root(error: BaseException) -> BaseException:
    """The driver for HTTP reports any failure to get a file's size as a missing file."""
    cause = error.__cause__
    is_from_the_web = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return cause if isinstance(error, FileNotFoundError) and cause and is_from_the_web else error


def _may_pass(path: str, error: BaseException) -> bool:
    if isinstance(error, ShortAnswer) or is_in_bucket(path):
        return isinstance(error, ShortAnswer)
    if is_on_web(path):
        import aiohttp

        if isinstance(error, aiohttp.ClientResponseError):
            return error.status in _PASSING_STATUSES
        if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return not isinstance(error, aiohttp.ClientSSLError)
    return isinstance(error, ConnectionError | TimeoutError)


def _named(path: str, error: BaseException) -> OSError:
    status = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object", path)
    cause = f"{type(error).__name__}: {_SECRETS.sub('', str(error))}".rstrip(": .")
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        return PermissionError(f"Access to {path!r} was refused ({cause}). Check the credentials or the signature.")
    return OSError(f"A request for {path!r} failed ({cause}). Check the address, the credentials and the network.")
