"""Copies within a store. Azure answers before a copy is done, and the copy fails if its source goes meanwhile."""

import asyncio
import time
from typing import Any

from keras_dsops.storage import requests
from keras_dsops.storage.drivers import provider_of
from keras_dsops.storage.paths import for_driver
from keras_dsops.storage.ranges import BadAnswer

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
