"""`make quick` runs one case of each table, a few examples of each property, and nothing that starts a process."""

import os

IS_QUICK = bool(os.environ.get("TEST_QUICKLY"))


def examples(count):
    return min(count, 4) if IS_QUICK else count
