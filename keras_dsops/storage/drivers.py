"""The driver of fsspec's that reaches a URL.

A *store* is whatever fsspec reaches: a bucket, a container or a web server.
"""

import functools
import os
import threading
from typing import Any

from keras_dsops.storage import ranges
from keras_dsops.storage.paths import SecretUrl, for_driver, is_local, scheme_of

REQUESTS_AT_ONCE = 64

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_EXTRAS |= {"http": "http", "https": "http"}
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs", "http": "aiohttp"}
_SILENCE_SECONDS = 30

_lock = threading.Lock()
_opened: dict[tuple[object, ...], Any] = {}


def provider_of(path: str) -> str | None:
    """The name of the extra that installs its driver, if there is one."""
    return _EXTRAS.get(scheme_of(path))


def is_in_store(path: str) -> bool:
    """Raises if no driver can reach it."""
    if is_local(path):
        return False
    if (failure := _failure_to_import(scheme := scheme_of(path))) is None:
        return True
    if extra := provider_of(path):
        raise ImportError(
            f"{path!r} needs the driver {_PACKAGES[extra]}. Install keras_dsops with the `{extra}` extra."
        )
    if isinstance(failure, ImportError):
        raise ImportError(f"{path!r} needs fsspec's driver for {scheme}://. {failure}")
    raise ValueError(f"{path!r} is on no known file system. Check its scheme, or install fsspec's driver for it.")


@functools.cache
def _failure_to_import(scheme: str) -> Exception | None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        return error.with_traceback(None)
    return None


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
    provider, settings = provider_of(path), settings | {"use_listings_cache": False}
    if provider == "s3":
        settings["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE} | (settings.get("config_kwargs") or {})
    if provider not in ("gcs", "http"):
        return settings
    import aiohttp

    # A limit on silence, and not on the whole request, which on a slow line may take long.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    session = ranges.session_settings(is_gcs=provider == "gcs") | {"trust_env": True}  # It follows `HTTP_PROXY`.
    if provider == "gcs":
        session |= settings.get("session_kwargs") or {}
        return {"requests_timeout": timeout} | settings | {"session_kwargs": session}
    # A signature covers the URL exactly as it is spelt.
    session |= {"timeout": timeout} | (settings.get("client_kwargs") or {})
    return {"encoded": is_signed} | settings | {"client_kwargs": session}
