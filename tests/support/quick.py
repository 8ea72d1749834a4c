"""How much of the suite runs.

`make quick` runs one case of each table, a few examples of each property, and nothing that starts a process.
`make test-all` adds the longest tests, a second variant of some, and twice the examples of each property.
"""

import os

import pytest

IS_QUICK = bool(os.environ.get("TEST_QUICKLY"))
IS_ALL = bool(os.environ.get("TEST_ALL"))
is_long = pytest.mark.skipif(not IS_ALL, reason="it is long; `make test-all` runs it")


def examples(count):
    return min(count, 4) if IS_QUICK else count if IS_ALL else -(-count // 2)
