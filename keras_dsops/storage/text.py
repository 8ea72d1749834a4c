"""Reads JSON that may have come from anywhere."""

import json
from typing import Any

MAX_DEPTH = 100


def parse_json(data: bytes | str) -> Any:
    """As `json.loads`, but deep nesting is a `ValueError` too. So code that walks the result may recurse."""
    try:
        document = json.loads(data)
        if not _is_too_deep(document):
            return document
    except RecursionError:
        pass
    raise ValueError(f"The JSON is nested more than {MAX_DEPTH} levels deep, which is the limit. Write it again.")


def _is_too_deep(document: Any) -> bool:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if isinstance(member, dict | list)]
    return bool(level)
