"""Layers that a loader's `transform` calls, and that would change a result in silence.

No graph shows what the input of a layer is made from. It is taken to come from a padded list if it has the values of
one, or if it gets wider when the lists do.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_dsops.datasets.layer_checks import (
    ENCODING,
    check_encoding,
    check_normalization,
    has_unstated_padding,
    pools_padding,
    refuse_labels_left_behind,
)
from keras_dsops.datasets.padded_lists import PaddedList, as_parsed
from keras_dsops.internals.layers import LayerCall, layer_calls
from keras_dsops.reading.description import FilesDescription
from keras_dsops.schema.feature import Feature
from keras_dsops.structures import flatten_with_path, map_structure

Batch = tuple[Any, ...]
_TEXT_KINDS = "OSTU"
_SENSITIVE_TO_PADDING = (*ENCODING, keras.layers.Normalization)


def call_checked(transform: Callable[[Batch], Batch], batch: Batch, description: FilesDescription) -> Batch:
    """Returns `transform(batch)`, or raises."""
    lists = list(as_parsed(description))
    varying = [each for each in lists if _has_varying_width(each)]
    fixed = [each for each in lists if has_unstated_padding(each.feature, description)]
    unchanged = map_structure(np.copy, batch) if varying or fixed else batch
    with layer_calls() as calls:
        result = transform(batch)
    if description.arguments.is_training:
        refuse_labels_left_behind(calls, description)
    if varying and any(isinstance(call.layer, _SENSITIVE_TO_PADDING) for call in calls):
        _check_varying_widths(transform, unchanged, varying, description)
    _check_fixed_widths(calls, unchanged, fixed, description)
    return result


def _has_varying_width(padded: PaddedList) -> bool:
    description = padded.description
    source = padded.feature.inner if padded.feature.is_derived else padded.feature
    is_bucketed = description.derived_from[padded.feature.name] in description.limits and not description.packs_records
    return source.list_length is not None and (source.shape[0] is None or is_bucketed)


def _check_fixed_widths(
    calls: list[LayerCall], batch: Batch, lists: list[PaddedList], description: FilesDescription
) -> None:
    parts = dict(flatten_with_path(batch))
    for padded, call in itertools.product(lists, (call for call in calls if pools_padding(call.layer))):
        values, part = _as_lists(call.input), parts.get(padded.path)
        if values is not None and part is not None and _begins_with(part, values):
            padding = _padding_in(values, padded.feature, is_as_stored=True)
            if np.any(values == padding):  # Otherwise they would be equal even if the function replaced the padding.
                check_encoding(call.layer, padded.feature, padding, False, description)


def _check_varying_widths(
    transform: Callable[[Batch], Batch], batch: Batch, lists: list[PaddedList], description: FilesDescription
) -> None:
    parts = dict(flatten_with_path(batch))
    lists = [each for each in lists if len(_shape_of(parts.get(each.path))) > 1]  # `augment` may have dropped some.
    stored = [(each.feature, parts[each.path]) for each in lists if not each.feature.is_derived]
    padded = {id(parts[each.path]) for each in lists}
    wider = map_structure(lambda part: np.hstack([part, part[:, -1:]]) if id(part) in padded else part, batch)
    wider_calls, is_encoded = iter(_calls_on(transform, wider)), False
    for call in _calls_on(transform, batch):
        twin, values = next(wider_calls, None), _as_lists(call.input)
        twin = twin if twin and twin.layer is call.layer else None
        if values is None or not stored:
            continue
        equal = [feature for feature, part in stored if _begins_with(part, values)]
        gets_wider = twin is not None and _shape_of(twin.input) != values.shape
        if not (equal or gets_wider):
            continue
        as_wide = [feature for feature, part in stored if part.shape[1] == values.shape[1]]
        feature = [*equal, *as_wide, stored[0][0]][0]
        if isinstance(call.layer, ENCODING):
            keeps_steps = _shape_of(call.output)[:2] == values.shape[:2]
            if twin and gets_wider:
                keeps_steps = _shape_of(twin.output) != _shape_of(call.output)
            padding = _padding_in(values, feature, is_as_stored=bool(equal) or not is_encoded)
            check_encoding(call.layer, feature, padding, keeps_steps, description)
            is_encoded = True
        elif values.ndim == 2 and (gets_wider or twin is None):  # A slice of a fixed width is a vector.
            check_normalization(call.layer, feature)


def _padding_in(values: np.ndarray, feature: Feature, is_as_stored: bool) -> np.ndarray:
    """Whatever has changed the values is taken to have made their padding 0 or an empty string."""
    is_text = values.dtype.kind in _TEXT_KINDS
    if is_as_stored and feature.padding is not None and is_text == (feature.dtype.kind in _TEXT_KINDS):
        return np.array(feature.padding, object if is_text else values.dtype)
    return np.array("", object) if is_text else np.zeros((), values.dtype)


def _calls_on(transform: Callable[[Batch], Batch], batch: Batch) -> list[LayerCall]:
    """The function may refuse a width that is not its batch's own. It has then shown all that it can."""
    with layer_calls() as calls, contextlib.suppress(Exception):
        transform(map_structure(np.copy, batch))
    return [call for call in calls if isinstance(call.layer, _SENSITIVE_TO_PADDING)]


def _shape_of(tensor: Any) -> tuple[Any, ...]:
    return tuple(getattr(tensor, "shape", ()))


def _as_lists(tensor: Any) -> np.ndarray | None:
    """`None` unless it is dense, and has several values a row."""
    if len(_shape_of(tensor)) < 2 or None in _shape_of(tensor) or not hasattr(tensor, "__array__"):
        return None
    try:
        return np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)
    except (TypeError, ValueError, NotImplementedError):  # It has no values, since layers are being built or compiled.
        return None


def _begins_with(lists: np.ndarray, values: np.ndarray) -> bool:
    """One step alone does not count, since a single value of the record may be equal to it."""
    start = lists[:, : values.shape[1]]
    return values.shape[1] > 1 and start.shape == values.shape and start.tolist() == values.tolist()
