"""Python functions in a dataset's graph, made safe at interpreter exit.

Python ends a thread that asks for the GIL during shutdown. If that is one of tf.data's, deleting its iterator
waits for ever. So at exit the sources run dry, and the interpreter waits for the calls under way.
"""

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import tensorflow as tf

_QUIET_SECONDS = 0.05
_LONGEST_CALL_SECONDS = 10

_Result = TypeVar("_Result")
_exiting = threading.Event()
_changed = threading.Condition()
_under_way: list[object] = []

is_exiting = _exiting.is_set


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
        return result.result()
    finally:
        del result  # An exception in it refers to this frame, and would keep the iterator alive.


def call_python(function: Callable[..., Any], arguments: Sequence[tf.Tensor], dtypes: Any, eager: bool = False) -> Any:
    """`tf.numpy_function`, or `tf.py_function` if `eager`."""
    _drain_at_exit()

    def counted(*values: Any) -> Any:
        with under_way():
            return function(*values)

    return (tf.py_function if eager else tf.numpy_function)(counted, list(arguments), dtypes)


@functools.cache
def _drain_at_exit() -> None:
    @atexit.register
    def drain() -> None:
        with _changed:
            _exiting.set()
            while _changed.wait(_LONGEST_CALL_SECONDS if _under_way else _QUIET_SECONDS):
                pass


def calls_python(graph: tf.compat.v1.GraphDef) -> bool:
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    return any(node.op in ("PyFunc", "PyFuncStateless", "EagerPyFunc") for node in nodes)
