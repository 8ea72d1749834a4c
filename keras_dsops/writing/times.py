"""Dates, times and durations as int64 microseconds: one unit, whichever library or type they come in."""

import datetime
from typing import Any

import numpy as np

TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)

_INFINITE = 2**63 - 1
_TOO_FAR = "a time is infinite, or too far off for int64 microseconds. Replace it with null."


def as_times(items: np.ndarray) -> np.ndarray:
    """From objects. Each is converted by itself, since their common unit might not reach all of them."""
    times = [np.asarray(_as_numpy_time(item)) for item in items.flat]
    if not items.ndim:
        return times[0]
    if len({time.dtype.kind for time in times}) > 1:
        raise ValueError("a list mixes dates with durations or times of day. Give all items one type.")
    return np.reshape(list(map(in_microseconds, times)), items.shape)


def _as_numpy_time(value: Any) -> np.datetime64 | np.timedelta64:
    """A time of day is the duration since midnight. A datetime with a zone is converted to UTC."""
    if hasattr(value, "to_numpy"):  # One of pandas's, which may be NaT or have nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.time):
        if value.tzinfo is not None:
            raise ValueError(f"the time of day {value} has a zone. Give it a date, or use `replace(tzinfo=None)`.")
        return np.timedelta64(((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond, "us")
    if isinstance(value, datetime.timedelta):
        return duration(value // datetime.timedelta(microseconds=1) * 1000)
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value if isinstance(value, np.timedelta64) else np.datetime64(value)


def duration(nanoseconds: int) -> np.timedelta64:
    """NumPy's own conversion wraps round if the duration is too long."""
    microseconds, rest = divmod(nanoseconds, 1000)
    if rest:
        raise _too_fine(f"{nanoseconds} nanoseconds")
    if abs(microseconds) >= _INFINITE:
        raise ValueError(_TOO_FAR)
    return np.timedelta64(microseconds, "us")


def in_microseconds(times: np.ndarray) -> np.ndarray:
    if np.isnat(times).any():
        raise ValueError("a list of times cannot hold NaT. Leave that entry out.")
    if times.dtype.kind == "m" and np.datetime_data(times.dtype)[0] in ("Y", "M"):
        raise ValueError("a duration of months or years has no fixed length. Convert it to days.")
    converted = times.astype(f"{times.dtype.kind}8[us]")
    changed = times[converted.astype(times.dtype) != times]
    if changed.size and not np.can_cast(times.dtype, converted.dtype):
        raise _too_fine(changed[0])
    if changed.size or np.abs(converted.view(np.int64)).max(initial=0) == _INFINITE:
        raise ValueError(_TOO_FAR)
    return converted


def _too_fine(time: object) -> ValueError:
    return ValueError(
        f"times are stored in microseconds, which cannot hold {time}. Round them, as with pandas's "
        '`.dt.floor("us")`, or keep the nanoseconds as integers, as with `.astype("int64")`.'
    )
