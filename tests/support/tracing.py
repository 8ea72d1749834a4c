"""Most of the tests' time goes into tracing graphs. These settings make that cheaper, and change no graph."""

import functools
import gc
import sys

import pytest

_TF_STACK = "tensorflow.python.util.tf_stack"


def make_tracing_cheap():
    """Call after the imports."""
    # Tracing makes many objects, and each full collection would walk all of TensorFlow's modules again.
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    # Each op notes the Python stack that made it, for its errors. Under pytest, that is a hundred frames.
    if tf_stack := sys.modules.get(_TF_STACK):
        empty = tf_stack.extract_stack(stacklevel=10**4)
        tf_stack.extract_stack = functools.wraps(tf_stack.extract_stack)(lambda stacklevel=1: empty)


@pytest.fixture
def op_stacks(monkeypatch):
    """For a test that needs an op's error as users see it."""
    tf_stack = sys.modules[_TF_STACK]
    monkeypatch.setattr(tf_stack, "extract_stack", tf_stack.extract_stack.__wrapped__)
