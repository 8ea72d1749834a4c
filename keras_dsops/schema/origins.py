"""Who decided that a feature's gaps are filled with 0: a label is filled in silence only if the user did.

The origin is an attribute of the spec, not a field. So it follows the spec into `{**schema}`, it changes neither
equality nor JSON, and a spec that the user alters (`_replace`, `dataclasses.replace`) becomes the user's own.
"""

import copy
import enum
from typing import Any

_ATTRIBUTE = "_keras_dsops_origin"


class Origin(enum.Enum):
    USER = "written by the user, or by TFDS"
    INFERRED = "made up by this package"
    UNKNOWN = "read from JSON, which does not say"


def origin_of(feature: Any) -> Origin:
    return getattr(feature, _ATTRIBUTE, Origin.USER)


def with_origin(feature: Any, origin: Origin) -> Any:
    if origin is origin_of(feature):
        return feature
    marked = copy.copy(feature)
    vars(marked)[_ATTRIBUTE] = origin
    return marked
