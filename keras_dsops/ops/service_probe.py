"""Finds a tf.data service, and waits for its workers."""

import re
import time

from keras_dsops.internals.service_calls import live_workers

_PAUSE_SECONDS = 0.2
_ADDRESS = re.compile(r"((?P<protocol>[a-z][a-z0-9+]*)://)?(?P<address>[^/\s]+:(?P<port>\d{1,5}))/?")


def split_address(service: object) -> tuple[str, str]:
    """The protocol, and `host:port`."""
    match = _ADDRESS.fullmatch(service.strip()) if isinstance(service, str) else None
    if not match or not 0 < int(match["port"]) < 2**16 or match["protocol"] in ("http", "https"):
        raise ValueError(f"A tf.data service address looks like 'grpc://host:5050'. Received: {service!r}")
    return match["protocol"] or "grpc", match["address"]


def describe_absence(address: str, workers: set[str] | None) -> str:
    if workers is None:
        return f"No tf.data dispatcher answers at {address!r}. Check the address, or start `keras-dsops dispatcher`."
    return f"The tf.data service at {address!r} has no workers that this machine can reach. Start `keras-dsops worker`."


def wait_for_workers(address: str, seconds: float) -> set[str]:
    deadline = time.monotonic() + seconds
    while not (workers := live_workers(address)):
        if time.monotonic() >= deadline:
            raise ConnectionError(describe_absence(address, workers))
        time.sleep(_PAUSE_SECONDS)
    return workers
