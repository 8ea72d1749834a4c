"""How much of the suite runs.

`make quick` runs one case of each table, a few examples of each property, and nothing that starts a process.
`make test-all` adds the few tests that take minutes each.
"""

import os

import pytest

IS_QUICK = bool(os.environ.get("TEST_QUICKLY"))
IS_ALL = bool(os.environ.get("TEST_ALL"))
takes_minutes = pytest.mark.skipif(not IS_ALL, reason="takes minutes; `make test-all` runs it")


def examples(count):
    return min(count, 4) if IS_QUICK else count
