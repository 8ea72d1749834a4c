"""Bytes to and from a store.

MERGED: Copies within a store. Azure answers before a copy is done, and the copy fails if its source goes meanwhile.
"""

import asyncio
import collections
import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from keras_dsops import threads
from keras_dsops.storage import drivers, listings, requests
from keras_dsops.storage.drivers import BadAnswer, provider_of
from keras_dsops.storage.paths import for_driver, is_in_bucket, is_on_web

_LONGEST_PAUSE_SECONDS = 2.0


async def copy(driver: Any, source_url: str, destination: str) -> None:
    """Returns once the copy is shown whole. It waits for as long as the store reports progress."""
    url, size = for_driver(destination), (await driver._info(source_url))["size"]
    await driver._cp_file(source_url, url)
    pause, last_state, deadline = requests.FIRST_PAUSE_SECONDS, None, 0.0
    while True:
        status, progress = await _status(driver, destination)
        copied = (await driver._info(url))["size"]
        if status == "success" and copied == size:
            return
        if (progress, copied) != last_state:
            last_state, deadline = (progress, copied), time.monotonic() + requests.PATIENCE_SECONDS
        if status not in ("success", "pending") or time.monotonic() > deadline:
            await driver._rm_file(url)
            raise BadAnswer(f"the store did not finish copying it to {destination!r}")
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def is_unfinished_copy(path: str) -> bool:
    """Whether a killed process left a copy there that is pending or has failed. Its source is then still whole."""
    if provider_of(path) != "azure":
        return False
    try:
        return requests.run(path, lambda driver, _: _status(driver, path))[0] != "success"
    except FileNotFoundError:
        return False


async def _status(driver: Any, path: str) -> tuple[str, str | None]:
    """Of the copy that made an object, and how far it has come. Only Azure has any other than "success"."""
    if provider_of(path) != "azure":
        return "success", None
    container, name, _ = driver.split_path(for_driver(path))
    async with driver.service_client.get_blob_client(container, name) as blob:
        state = (await blob.get_blob_properties()).copy
    return state.status or "success", state.progress


_USUAL_REQUEST_BYTES = 2**21

_check_before_change = contextvars.ContextVar[Callable[[], None]]("check_before_change", default=lambda: None)


def _fetch(path: str, offset: int, size: int) -> Future[bytes]:
    """Exactly these bytes, or fewer if the object has shrunk."""

    async def request(driver: Any, url: str) -> bytes:
        failure: Exception
        try:
            data = await drivers.read(driver, provider_of(path), url, range(offset, offset + size))
        except Exception as error:
            # Each driver has its own error for a range past the end.
            is_past_end = any(sign in str(error).lower() for sign in ("satisfiable", "invalidrange"))
            if not (is_past_end or requests.status_of(error) == 416):
                raise
            data, failure = b"", error
        else:
            failure = requests.ShortAnswer(f"it gave {len(data):,} of {size:,} bytes")
        if len(data) < size and (await driver._info(url))["size"] > offset + len(data):
            raise failure
        return data

    return requests.start(path, request)


class Range(NamedTuple):
    path: str
    offset: int
    size: int


class Ranges:
    """Ranges that are all under way at once, to be read in turn. Neighbours are joined, to make few requests."""

    def __init__(self, wanted: Sequence[Range]) -> None:
        joined: list[Range] = []
        for each in wanted:
            last = joined[-1] if joined else None
            adjoins = last and (each.path, each.offset) == (last.path, last.offset + last.size)
            if last and adjoins and last.size < _USUAL_REQUEST_BYTES:
                joined[-1] = last._replace(size=last.size + each.size)
            else:
                joined.append(each)
        self._waiting = collections.deque((each.size, _fetch(*each)) for each in joined)
        self._at_hand, self._left = memoryview(b""), 0

    def readinto(self, room: np.ndarray) -> int:
        """`room` is as large as the next range."""
        if not self._left:
            self._left, future = self._waiting.popleft()
            self._at_hand = memoryview(threads.wait_for(future))
        part, self._at_hand = self._at_hand[: len(room)], self._at_hand[len(room) :] or memoryview(b"")
        room[: len(part)], self._left = np.frombuffer(part, np.uint8), self._left - len(room)
        return len(part)

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].cancel()


class Download:
    """Bytes `offset` to `stop` of an object, front to back. Up to `ahead` of them are fetched before they are read."""

    def __init__(self, path: str, offset: int, stop: int, ahead: int) -> None:
        self._path, self._offset, self._requested, self._stop, self._ahead = path, offset, offset, stop, ahead
        # Two requests or more, so that one is under way while another is read.
        self._request_bytes = max(
            min(ahead if stop - offset <= ahead else ahead // 2, _USUAL_REQUEST_BYTES), ahead // 8
        )
        self._waiting: collections.deque[tuple[int, Future[bytes]]] = collections.deque()
        self._at_hand = memoryview(b"")
        self._request()

    def _request(self) -> None:
        while size := min(self._request_bytes, max(self._stop - self._requested, 0)):
            if self._requested + size > self._offset + self._ahead:
                return
            self._waiting.append((size, _fetch(self._path, self._requested, size)))
            self._requested += size

    def _parts(self, size: int) -> Iterator[memoryview]:
        while size and (self._at_hand or self._waiting):
            if not self._at_hand:
                expected, future = self._waiting.popleft()
                self._at_hand = memoryview(threads.wait_for(future))
                if len(self._at_hand) < expected:
                    self.close()
            part, self._at_hand = self._at_hand[:size], self._at_hand[size:]
            self._offset, size = self._offset + len(part), size - len(part)
            self._request()
            yield part

    def read(self, size: int) -> bytes:
        return b"".join(self._parts(size))

    def readinto(self, room: np.ndarray) -> int:
        filled = 0
        for part in self._parts(len(room)):
            room[filled : filled + len(part)] = np.frombuffer(part, np.uint8)
            filled += len(part)
        return filled

    def close(self) -> None:
        self._stop = 0
        while self._waiting:
            self._waiting.pop()[1].cancel()


def upload(local_path: str, path: str) -> None:
    """In a bucket, the object appears whole or not at all."""
    _change(path, lambda driver, url: driver._put_file(local_path, url))


def make_directories(path: str) -> None:
    if not is_in_bucket(path):  # There, a driver would create a bucket whose name was mistyped.
        _change(path, lambda driver, url: driver._makedirs(url, exist_ok=True))


def move(source: str, destination: str) -> None:
    """The store copies it, and the source is removed once the copy is whole."""
    _change(source, lambda driver, url: copy(driver, url, destination))
    remove(source)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _change(path, lambda driver, url: driver._rm_file(url))


def remove_empty_directory(path: str) -> None:
    """To Azure it is a blob, and adlfs's `rmdir` is only for containers."""
    is_blob = provider_of(path) == "azure"
    _change(path, lambda driver, url: driver._rm_file(url) if is_blob else driver._rmdir(url))


@contextlib.contextmanager
def checking_each_change(check: Callable[[], None]) -> Iterator[None]:
    token = _check_before_change.set(check)
    try:
        yield
    finally:
        _check_before_change.reset(token)


def check_change() -> None:
    _check_before_change.get()()


def _change(path: str, request: requests.Request[object]) -> None:
    if is_on_web(path):
        raise PermissionError(f"{path!r} is on a web server, which can only be read. Write to a bucket or a disk.")
    check_change()
    try:
        requests.run(path, request, is_brief=False)
    finally:
        listings.forget()
