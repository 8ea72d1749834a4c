"""TFDS's features, as a schema. Import it only where the `tfds` extra is known to be installed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from tensorflow_datasets import features as theirs

from keras_dsops.schema.dtypes import dtype_name
from keras_dsops.schema.lists import Repeated
from keras_dsops.schema.pictures import Image, UnconvertedImage
from keras_dsops.schema.plain import Delegated, FixedLenFeature, list_of
from keras_dsops.schema.requirements import KINDS
from keras_dsops.schema.schema import Schema
from keras_dsops.schema.tensor import Tensor

Wrap = Callable[[Any], Any]


def leaves(
    feature: Any, path: tuple[str, ...] = (), wrap: Wrap = lambda inner: inner
) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's name, the leaf, and a feature tree that holds it alone. A nested Dataset counts as a Sequence."""
    if isinstance(feature, theirs.FeaturesDict):
        for key, child in feature.items():
            yield from leaves(child, (*path, key), lambda inner, key=key: wrap(theirs.FeaturesDict({key: inner})))  # type: ignore[misc]
    elif isinstance(feature, theirs.Sequence):
        length = _infos(feature.get_serialized_info())[0].shape[0]
        yield from leaves(feature.feature, path, lambda inner: wrap(theirs.Sequence(inner, length)))
    else:
        yield "/".join(path), feature, wrap(feature)


def schema_of(features: Any, wanted: Collection[str] | None, format: str) -> Schema:
    """Of the features that only TFDS can decode, it has those that are `wanted`, or within one that is."""
    specs: dict[str, Any] = {}
    for name, leaf, tree in leaves(features):
        infos = _infos(tree.get_serialized_info())
        if native := _native(leaf, infos[0]) if len(infos) == 1 and infos[0].sequence_rank <= 1 else None:
            specs[name] = native
        elif wanted is None or any(_overlap(name, other) for other in wanted):
            specs |= _delegated(name, leaf, tree, infos, format)
    return Schema(specs)


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def _infos(info: Any) -> list[Any]:
    return [leaf for part in info.values() for leaf in _infos(part)] if isinstance(info, Mapping) else [info]


def _native(leaf: Any, stored: Any) -> Any:
    """Our own spec, where it gives the same values; it decodes a batch at a time."""
    shape, dtype = tuple(stored.shape), dtype_name(stored.np_dtype)
    if type(leaf) is theirs.Image and leaf.np_dtype in (np.uint8, np.uint16) and leaf.shape[2] in (None, 1, 3, 4):
        size = None if None in leaf.shape[:2] else leaf.shape[:2]
        kind = UnconvertedImage if leaf.shape[2] is None else Image
        image = kind(size, leaf.shape[2] or 3, leaf.np_dtype, resize="none")
        return Repeated(image, shape[0]) if shape else image
    is_stored_as_is = type(leaf).decode_example is theirs.Tensor.decode_example and dtype == dtype_name(leaf.np_dtype)
    if not is_stored_as_is or None in shape[1:] or 0 in shape or stored.default_value is not None:
        return None
    if dtype not in KINDS:
        return Tensor(dtype, shape, "float_list" if "float" in dtype else "int64_list")
    if None in shape:
        return list_of(dtype, shape[1:])
    return FixedLenFeature(shape, dtype)


def _delegated(name: str, leaf: Any, tree: Any, infos: list[Any], format: str) -> dict[str, Delegated]:
    if format != "tf":
        raise ValueError(
            f'Only TFDS can decode the feature {name!r}, and it needs TensorFlow for that. Use `format="tf"`, or name '
            "the other features in `inputs`."
        )
    from keras_dsops.tfdata.tfds_decoders import delegated

    return delegated(name, leaf, tree, infos)
