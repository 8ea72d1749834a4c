"""Dates, times and durations as int64 microseconds: one unit, whichever library or type they come in."""

import datetime
from typing import Any

import numpy as np

TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def as_numpy_time(value: Any) -> np.datetime64 | np.timedelta64:
    """A time of day is the duration since midnight. A datetime with a zone is converted to UTC."""
    if hasattr(value, "to_numpy"):  # One of pandas's, which may be NaT or have nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.time):
        return np.timedelta64(((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond, "us")
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.timedelta64(value) if isinstance(value, datetime.timedelta | np.timedelta64) else np.datetime64(value)


def microseconds(times: np.ndarray) -> tuple[np.ndarray, bool]:
    """Since 1970, or of a duration. Also tells whether any had a finer part."""
    if np.isnat(times).any():
        raise ValueError("a list of times cannot hold NaT. Leave that entry out.")
    converted = times.astype(f"{times.dtype.kind}8[us]")
    is_changed, is_finer = (
        bool((converted.astype(times.dtype) != times).any()),
        not np.can_cast(times.dtype, converted.dtype),
    )
    if (is_changed and not is_finer) or np.abs(converted.view(np.int64)).max(initial=0) == 2**63 - 1:
        raise ValueError("a time is infinite, or too far off for int64 microseconds. Replace it with null.")
    return converted.view(np.int64), is_changed
