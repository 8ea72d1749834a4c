"""Keeps with a model the classes that it was trained on, also in its `.keras` file.

Keras keeps nothing of a file that it does not know. So a digest of each feature's classes is added to the name of the
saved optimizer, which Keras restores and never uses. The file still loads without this package.
"""

import dataclasses
import re
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_dsops.internals.private import replace
from keras_dsops.messages import listing

Classes = Mapping[str, tuple[Any, ...]]  # By the part of a batch, such as "y".

_IN_NAME = re.compile(r"__classes_([0-9a-f]{8})_([0-9a-f]{8})")


@dataclasses.dataclass(frozen=True)
class _CompileConfig:
    """Stands in for a model's `get_compile_config`."""

    stock: Callable[[], Any]
    classes: Classes
    optimizer: weakref.ref

    def __call__(self) -> Any:
        config = self.stock()
        if isinstance(optimizer := config.get("optimizer"), dict) and "name" in optimizer["config"]:
            digests = "".join(f"__classes_{_digest(part)}_{_digest(names)}" for part, names in self.classes.items())
            optimizer["config"]["name"] = _IN_NAME.sub("", optimizer["config"]["name"]) + digests
        return config


def remember(model: keras.Model, classes: Classes) -> None:
    earlier = model.get_compile_config
    if classes or isinstance(earlier, _CompileConfig):
        stock = earlier.stock if isinstance(earlier, _CompileConfig) else earlier
        replace(model, get_compile_config=_CompileConfig(stock, classes, weakref.ref(model.optimizer or model)))


def check(model: keras.Model, classes: Classes, is_fit: bool) -> set[str]:
    """Returns the parts whose classes the model knows. After a new `compile`, it may learn others."""
    if isinstance(known := model.get_compile_config, _CompileConfig):
        if is_fit and known.optimizer() is not model.optimizer:
            return set()
        parts = {part for part in classes if part in known.classes}
        for part in parts:
            if any(old != new for old, new in zip(known.classes[part], classes[part], strict=False)):
                raise _error(part, f"the classes {listing(known.classes[part], 5)}", classes[part], is_fit)
        return parts
    optimizer = getattr(model, "optimizer", None)
    saved = dict(_IN_NAME.findall(getattr(getattr(optimizer, "inner_optimizer", optimizer), "name", "")))
    parts = {part for part in classes if _digest(part) in saved}
    for part in parts:
        if saved[_digest(part)] != _digest(classes[part]):
            raise _error(part, "other classes", classes[part], is_fit)
    return parts


def _digest(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _error(part: str, trained_on: str, names: tuple[Any, ...], is_fit: bool) -> ValueError:
    other_fix = " To train the model on these classes, compile it again." * is_fit
    return ValueError(
        f"In {part}, the model was trained on {trained_on}, but this data numbers {listing(names, 5)}. Build it with "
        f"`features=train.schema`, or with `ClassLabel(train.class_names)`.{other_fix}"
    )
