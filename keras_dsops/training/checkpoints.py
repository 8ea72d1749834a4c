"""The files of `Resume`: `checkpoint-<number>.npz`, with a JSON `state` and the bytes of each array."""

import contextlib
import dataclasses
import io
import json
import re
import zipfile
from typing import Any, BinaryIO

import numpy as np

from keras_dsops import storage
from keras_dsops.messages import warn
from keras_dsops.storage.text import parse_json

VERSION = 2

_NAME = re.compile(r"checkpoint-([0-9]{8}|[1-9][0-9]{8,})\.npz")
# Every version is a zip archive that begins with `state.npy`, whose JSON begins with these two keys.
_START = re.compile(rb'PK.{28}state\.npy.*?\{"version": \d+, "position": \{', re.DOTALL)
_START_BYTES = 512
_TAG = "resume-"
_POSITION_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    state: dict[str, Any]
    values: dict[str, list[np.ndarray]]


class CheckpointDirectory:
    """It may hold a user's files too, under any name. A file is removed only if its name and its content are ours."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._own: list[str] = []
        self._last_whole: str | None = None

    def _numbered(self) -> list[tuple[int, str]]:
        """Whatever has a checkpoint's name, oldest first."""
        matches = filter(None, map(_NAME.fullmatch, storage.names_in(self._directory)))
        return sorted((int(match[1]), storage.join(self._directory, match[0])) for match in matches)

    def prepare(self) -> None:
        """Fails now, and not after hours of training, if nothing can be saved here."""
        for name in storage.names_in(self._directory):
            if storage.is_temporary(name, _TAG):  # A kill in the middle of a save left it.
                storage.remove(storage.join(self._directory, name))
        storage.check_writable(self._directory)

    def save(self, state: dict[str, Any], values: dict[str, list[np.ndarray]]) -> None:
        """Keeps the new checkpoint, and the last whole one before it."""
        number = 1 + max((number for number, _ in self._numbered()), default=0)
        path = storage.join(self._directory, f"checkpoint-{number:08d}.npz")
        with storage.replacing(path, durable=True, tag=_TAG) as file:
            _write(file, state, values)
        for old in self._own:
            if old not in (self._last_whole, path):
                storage.remove(old)
        self._own, self._last_whole = [*filter(None, [self._last_whole]), path], path

    def latest_position(self) -> dict[str, Any] | None:
        """From the first bytes of a checkpoint, and so unchecked."""
        for _, path in reversed(self._numbered()):
            head = storage.read_file(path, size=_POSITION_BYTES) if _is_own(path) else b""
            if start := _START.match(head[:_START_BYTES]):
                with contextlib.suppress(ValueError, RecursionError):
                    position, _ = json.JSONDecoder().raw_decode(head[start.end() - 1 :].decode("latin-1"))
                    if isinstance(position.get("data"), dict):
                        return position
        return None

    @storage.listing_once()
    def load_latest(self) -> Checkpoint | None:
        paths = [path for _, path in self._numbered()]
        self._own, self._last_whole = list(filter(_is_own, paths)), None
        torn = []
        for path in reversed(paths):
            if path not in self._own:
                warn(f"{path!r} is damaged, or was not written by `Resume`. It is left alone, and not used.")
                continue
            try:
                checkpoint = _load(path)
            except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError):
                torn.append(path)
                continue
            for damaged in torn:
                warn(f"{damaged!r} is damaged. Resuming from {path!r}.")
            self._last_whole = path
            return checkpoint
        if torn:
            raise ValueError(f"Every checkpoint in {self._directory!r} is damaged. Remove them to start afresh.")
        return None


def _is_own(path: str) -> bool:
    """By its first bytes, which a torn checkpoint still has."""
    return storage.is_file(path) and bool(_START.match(storage.read_file(path, size=_START_BYTES)))


def _write(file: BinaryIO, state: dict[str, Any], values: dict[str, list[np.ndarray]]) -> None:
    layout = {group: [[value.dtype.name, value.shape] for value in arrays] for group, arrays in values.items()}
    text = json.dumps({"version": VERSION, "position": state["position"], **state, "variables": layout})
    members = {f"{group}_{n}": value.tobytes() for group, arrays in values.items() for n, value in enumerate(arrays)}
    members = {"state": text.encode(), **members}
    as_bytes: dict[str, Any] = {name: np.frombuffer(data, np.uint8) for name, data in members.items()}
    np.savez(_Unseekable(file), **as_bytes)


class _Unseekable(io.RawIOBase):
    """Remote files cannot seek while they are written, and zipfile copes with a file that says so."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        self._file.write(bytes(data))
        return len(data)


def _load(path: str) -> Checkpoint:
    with zipfile.ZipFile(io.BytesIO(storage.read_file(path))) as archive:

        def member(name: str) -> np.ndarray:
            return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)  # `read` checks the CRC.

        state = parse_json(member("state").tobytes())
        if state["version"] not in range(1, VERSION + 1):
            raise ValueError(f"{path!r} has format version {state['version']!r}, not {VERSION}. Upgrade keras_dsops.")
        values = {
            group: [member(f"{group}_{n}").view(dtype).reshape(shape) for n, (dtype, shape) in enumerate(layout)]
            for group, layout in state.pop("variables").items()
        }
    return Checkpoint(path, state, values)
