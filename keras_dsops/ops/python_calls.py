"""Python functions in a dataset's graph, made safe at interpreter exit.

Python ends a thread that asks for the GIL during shutdown. If that is one of tf.data's, deleting its iterator
waits for ever. So at exit the sources run dry, and the interpreter waits for the calls under way.
"""

import atexit
import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_dsops import threads
from keras_dsops.storage.buffers import watched_integer

_QUIET_SECONDS = 0.05
_LONGEST_CALL_SECONDS = 10

_Result = TypeVar("_Result")
_changed = threading.Condition()
_under_way: list[object] = []

is_exiting = threads.exiting.is_set


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    _under_way.append(None)
    try:
        yield
    finally:
        _under_way.pop()
        if is_exiting():
            with _changed:
                _changed.notify()


def interruptibly(function: Callable[[], _Result]) -> _Result:
    """Waits for a blocking op from another thread, because Ctrl-C is not heard inside one."""
    result: Future[_Result] = Future()

    def run(result: Future[_Result]) -> None:
        with under_way():
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, args=(result,), daemon=True).start()
    try:
        return threads.result_of(result)
    finally:
        del result  # An exception in it refers to this frame, and would keep the iterator alive.


class FunctionOwner:
    """Owns the Python functions of the graphs that are traced in `with owner.collecting()`.

    A traced graph is full of reference cycles. If it owned the functions, the buffers and caches that they use would
    outlive their dataset until the next full collection, which in a process that has imported TensorFlow is rare.
    """

    def __init__(self) -> None:
        self.functions: list[Callable[..., Any]] = []

    def kept_alive_by(self, value: int) -> np.ndarray:
        """The value, for a Python call to return. This owner lives for as long as TensorFlow holds it."""
        return watched_integer(value, lambda: self)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _owner.set(self)
        try:
            yield
        finally:
            _owner.reset(token)


_owner: contextvars.ContextVar[FunctionOwner | None] = contextvars.ContextVar("owner", default=None)


def call_python(function: Callable[..., Any], arguments: Sequence[tf.Tensor], dtypes: Any, eager: bool = False) -> Any:
    """`tf.numpy_function`, or `tf.py_function` if `eager`."""
    _drain_at_exit()
    if owner := _owner.get():
        owner.functions.append(function)
        function = weakref.proxy(function)

    def counted(*values: Any) -> Any:
        with under_way():
            return function(*values)

    return (tf.py_function if eager else tf.numpy_function)(counted, list(arguments), dtypes)


@functools.cache
def _drain_at_exit() -> None:
    @atexit.register
    def drain() -> None:
        with _changed:
            threads.exiting.set()
            while _changed.wait(_LONGEST_CALL_SECONDS if _under_way else _QUIET_SECONDS):
                pass


def ops_in(graph: tf.compat.v1.GraphDef) -> set[str]:
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    return {node.op for node in nodes}


def calls_python(graph: tf.compat.v1.GraphDef) -> bool:
    return not ops_in(graph).isdisjoint(("PyFunc", "PyFuncStateless", "EagerPyFunc"))
