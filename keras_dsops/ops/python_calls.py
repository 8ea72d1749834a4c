"""Python functions in a dataset's graph, made safe at interpreter exit.

Python ends a thread that asks for the GIL during shutdown. If that is one of tf.data's, deleting its iterator
waits for ever. So at exit the sources run dry, and the interpreter waits for the calls under way.
"""

import atexit
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_QUIET_SECONDS = 0.05
_LONGEST_CALL_SECONDS = 10

_exiting = threading.Event()
_changed = threading.Condition()
_under_way: list[object] = []

is_exiting = _exiting.is_set


def call_python(function: Callable[..., Any], arguments: Sequence[tf.Tensor], dtypes: Any, eager: bool = False) -> Any:
    """`tf.numpy_function`, or `tf.py_function` if `eager`."""
    _drain_at_exit()

    def counted(*values: Any) -> Any:
        _under_way.append(function)
        try:
            return function(*values)
        finally:
            _under_way.pop()
            if is_exiting():
                with _changed:
                    _changed.notify()

    return (tf.py_function if eager else tf.numpy_function)(counted, list(arguments), dtypes)


@functools.cache
def _drain_at_exit() -> None:
    @atexit.register
    def drain() -> None:
        with _changed:
            _exiting.set()
            while _changed.wait(_LONGEST_CALL_SECONDS if _under_way else _QUIET_SECONDS):
                pass
