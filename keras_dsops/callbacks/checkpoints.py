"""The files of `Resume`: `checkpoint-<number>.npz`, with a JSON `state` and the bytes of each variable."""

import dataclasses
import io
import json
import os
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops.messages import warn
from keras_dsops.records import storage

VERSION = 1

_KEPT = 2
_NAME = re.compile(r"checkpoint-(\d+)\.npz")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    state: dict[str, Any]
    values: dict[str, list[np.ndarray]]

    def restore(self, group: str, variables: Sequence[keras.Variable]) -> None:
        saved = [(value.shape, value.dtype.name) for value in self.values[group]]
        current = [(tuple(variable.shape), variable.dtype) for variable in variables]
        if saved != current:
            old, new = next(
                ((a, b) for a, b in zip(saved, current, strict=False) if a != b), (len(saved), len(current))
            )
            raise ValueError(
                f"{self.path!r} does not fit the {group} variables: saved {old}, now {new}. "
                "Build and compile the same model, or start afresh in another directory."
            )
        for variable, value in zip(variables, self.values[group], strict=True):
            variable.assign(value)


class CheckpointDirectory:
    def __init__(self, directory: str) -> None:
        self._directory = directory

    def _names(self) -> list[str]:
        return tf.io.gfile.listdir(self._directory) if tf.io.gfile.isdir(self._directory) else []

    def _numbered(self) -> list[tuple[int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self._names()))
        return sorted((int(match[1]), os.path.join(self._directory, match[0])) for match in matches)

    def prepare(self) -> None:
        """Fails now, and not after hours of training, if nothing can be saved here."""
        for name in filter(storage.is_temporary, self._names()):
            storage.remove(os.path.join(self._directory, name))
        trial = storage.temporary_name(os.path.join(self._directory, ""))
        with storage.replacing(trial) as file:
            file.write(b"")
        storage.remove(trial)

    def save(self, state: dict[str, Any], values: dict[str, list[np.ndarray]]) -> None:
        layout = {group: [[value.dtype.name, value.shape] for value in arrays] for group, arrays in values.items()}
        text = json.dumps({"version": VERSION, **state, "variables": layout})
        members = {
            f"{group}_{n}": value.tobytes() for group, arrays in values.items() for n, value in enumerate(arrays)
        }
        earlier = self._numbered()
        path = os.path.join(self._directory, f"checkpoint-{earlier[-1][0] + 1 if earlier else 1:08d}.npz")
        with storage.replacing(path, durable=True) as file, zipfile.ZipFile(_Forwards(file), "w") as archive:  # type: ignore[call-overload]
            for name, data in {"state": text.encode(), **members}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.frombuffer(data, np.uint8), allow_pickle=False)
        for _, old in earlier[: 1 - _KEPT]:
            storage.remove(old)

    def load_latest(self, discard_torn: bool) -> Checkpoint | None:
        torn = []
        for _, path in reversed(self._numbered()):
            try:
                checkpoint = _load(path)
            except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError):
                torn.append(path)
                continue
            for damaged in torn:
                warn(f"{damaged!r} is damaged. Resuming from {path!r}.")
                if discard_torn:
                    tf.io.gfile.rename(damaged, f"{damaged}.damaged", overwrite=True)
            return checkpoint
        if torn:
            raise ValueError(f"Every checkpoint in {self._directory!r} is damaged. Remove them to start afresh.")
        return None


class _Forwards:
    """Remote files cannot seek while they are written; zipfile copes if it sees no `seek`."""

    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush

    def write(self, data: bytes) -> int:
        self._file.write(bytes(data))
        return len(data)


def _load(path: str) -> Checkpoint:
    with zipfile.ZipFile(io.BytesIO(storage.read_file(path))) as archive:

        def member(name: str) -> np.ndarray:
            return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)  # `read` checks the CRC.

        state = json.loads(member("state").tobytes())
        if state["version"] != VERSION:
            raise ValueError(f"{path!r} has format version {state['version']!r}, not {VERSION}. Upgrade keras_dsops.")
        values = {
            group: [member(f"{group}_{n}").view(dtype).reshape(shape) for n, (dtype, shape) in enumerate(layout)]
            for group, layout in state.pop("variables").items()
        }
    return Checkpoint(path, state, values)
