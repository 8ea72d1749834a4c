"""Local paths and URLs, as users write them."""

import os
import re

Path = str | os.PathLike[str]

_WEB_SCHEMES = ("http", "https")
_WEB_URL = re.compile(
    r"(?P<scheme>.*?://)(?P<login>[^/?#]*@|)(?P<place>[^?#]*)(?P<query>[^#]*)(?P<label>.*)", re.DOTALL
)
# Elsewhere `?` is part of a glob, and `container@account` is no login.
_OTHER_URL = re.compile(
    r"(?P<scheme>.*?://)(?P<login>[^/:]*:[^/]*@|)(?P<place>.*?)(?P<query>\?[\w-]+=.*|)(?P<label>)", re.DOTALL
)


class SecretUrl(str):
    """A URL without its login and query, which may hold a password or a signature. Only `for_driver` adds those.

    So wherever it is shown, stored or compared, it is the same text whatever the signature.
    """

    login: str
    query: str


def is_local(path: str) -> bool:
    return "://" not in path


def scheme_of(path: str) -> str:
    return "" if is_local(path) else path.partition("://")[0]


def is_on_web(path: str) -> bool:
    return scheme_of(path) in _WEB_SCHEMES


def normalise(path: Path | bytes) -> str:
    text = os.fsdecode(path)
    if not text:
        raise ValueError("A path is the empty string. Pass '.' for the current directory.")
    if is_local(text):
        return os.path.expanduser(text)
    parts = (_WEB_URL if is_on_web(text) else _OTHER_URL).fullmatch(text)
    if parts is None or scheme_of(text) == "file" or not (parts["login"] or parts["query"]):
        return text
    return _with_secrets(parts["scheme"] + parts["place"] + parts["label"], parts["login"], parts["query"])


def _with_secrets(text: str, login: str, query: str) -> SecretUrl:
    url = SecretUrl(text)
    url.login, url.query = login, query
    return url


def with_secrets_of(source: str, derived: str) -> str:
    """For a path near `source`. A login, or the signature of a whole container, is needed there too."""
    return _with_secrets(derived, source.login, source.query) if isinstance(source, SecretUrl) else derived


def for_driver(path: str) -> str:
    place = path.partition("#")[0] if is_on_web(path) else path
    return place.replace("://", f"://{path.login}", 1) + path.query if isinstance(path, SecretUrl) else place


def absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else path


def join(directory: str, *names: str) -> str:
    return with_secrets_of(directory, os.path.join(directory, *names))


def parent(path: str) -> str:
    """A bucket or a host is its own parent."""
    is_top = not is_local(path) and "/" not in path.partition("://")[2] and scheme_of(path) != "file"
    return path if is_top else with_secrets_of(path, os.path.dirname(path))
