"""Spreads work that holds no GIL over the cores."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, 64)


def in_parallel(function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """An error or Ctrl-C does not wait for the calls under way."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Helpers:
    """The cores that `busy` threads leave idle. A call runs on one of those if it is free, and else at once."""

    def __init__(self, busy: int) -> None:
        idle = max(cores() - busy, 0)
        self._pool, self._free = ThreadPoolExecutor(max(idle, 1)), threading.Semaphore(idle)

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        if self._free.acquire(blocking=False):
            future = self._pool.submit(function, *arguments)
            future.add_done_callback(lambda _: self._free.release())
        else:
            future = Future()
            future.set_result(function(*arguments))
        return future

    def close(self) -> None:
        self._pool.shutdown(wait=False)
