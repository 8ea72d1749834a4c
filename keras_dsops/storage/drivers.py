"""Which code reaches a URL: a driver of fsspec's, or TensorFlow's own file systems.

A *store* is whatever fsspec reaches: a bucket, a container or a web server.
"""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.storage.paths import SecretUrl, for_driver, is_local, is_on_web, scheme_of

REQUESTS_AT_ONCE = 64

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_EXTRAS |= {"http": "http", "https": "http"}
_ON_THIS_MACHINE = ("", "file", "ram")
_SILENCE_SECONDS = 30

_lock = threading.Lock()
_opened: dict[tuple[object, ...], Any] = {}


def is_in_store(path: str) -> bool:
    """Raises if nothing can reach it."""
    if (scheme := scheme_of(path)) in _ON_THIS_MACHINE:
        return False
    if scheme in _EXTRAS and _has_driver(scheme):
        return True
    if is_known_to_tensorflow(path):
        return False
    if scheme in _EXTRAS:
        raise ImportError(f"{path!r} needs a driver for {scheme}://. Install keras_dsops {_with_extra(scheme)}.")
    if not _has_driver(scheme):
        raise ValueError(f"{path!r} is on no known file system. Check its scheme, or install fsspec's driver for it.")
    return True


def is_known_to_tensorflow(path: str) -> bool:
    return is_local(path) or scheme_of(path) in tf.io.gfile.get_registered_schemes()


def is_elsewhere(path: str) -> bool:
    """Whether reading it waits on another machine."""
    return scheme_of(path) not in _ON_THIS_MACHINE


def is_in_bucket(path: str) -> bool:
    """Buckets have no directories to make, and their drivers try a failed request again by themselves."""
    return scheme_of(path) in _EXTRAS and not is_on_web(path)


def advice_for_exact_reads(paths: Sequence[str]) -> str | None:
    """If TensorFlow would fetch one of these from another machine, how to leave that to a driver."""
    scheme = next((scheme_of(path) for path in paths if is_elsewhere(path) and not is_in_store(path)), None)
    return scheme and (f"Install keras_dsops {_with_extra(scheme)}" if scheme in _EXTRAS else "Pass `index=False`")


def _with_extra(scheme: str) -> str:
    return f"with the `{_EXTRAS[scheme]}` extra"


@functools.cache
def _has_driver(scheme: str) -> bool:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError):
        return False
    return True


def driver_for(path: str) -> Any:
    """An asynchronous fsspec file system. It is made anew when the user changes fsspec's settings."""
    import fsspec
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    url, is_signed = for_driver(path), isinstance(path, SecretUrl) and bool(path.query)
    key = (os.getpid(), *url.split("/")[:3], is_signed, repr(fsspec.config.conf))
    with _lock:
        if key not in _opened:
            settings = fsspec.config.apply_config(fsspec.get_filesystem_class(scheme_of(path)), {})
            driver = fsspec.url_to_fs(url, **_with_our_defaults(path, is_signed, settings))[0]
            _opened[key] = driver if driver.async_impl else AsyncFileSystemWrapper(driver)
        return _opened[key]


def _with_our_defaults(path: str, is_signed: bool, settings: dict[str, Any]) -> dict[str, Any]:
    """The user's settings win, except that a driver must remember no listing: it would hide a change."""
    extra, settings = _EXTRAS.get(scheme_of(path)), settings | {"use_listings_cache": False}
    if extra == "s3":
        settings["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE} | (settings.get("config_kwargs") or {})
    if extra in ("gcs", "http"):
        import aiohttp

        # A limit on silence, and not on the whole request, which on a slow line may take long.
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        if extra == "gcs":
            return {"requests_timeout": timeout} | settings
        # Ranges count the bytes as stored, and a signature covers the URL exactly as it is spelt.
        client = {"timeout": timeout, "auto_decompress": False, "headers": {"Accept-Encoding": "identity"}}
        return {"encoded": is_signed} | settings | {"client_kwargs": client | (settings.get("client_kwargs") or {})}
    return settings
