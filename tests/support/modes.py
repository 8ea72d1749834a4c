"""Every way of reading. The service needs a network namespace, so it is the one mode of a process of its own."""

import atexit
import contextlib
import functools
import os
from unittest import mock

import pytest

from keras_dsops import Tuning, parsed_tfrecords
from keras_dsops.tools.cluster import local_cluster
from tests.support.forking import Python

FILE_MODES = ["fast", "portable", "streamed"]
MODES = ["service"] if os.environ.get("TEST_SERVICE") else [*FILE_MODES, "compiled", "cached"]
every_file_mode = pytest.mark.parametrize("mode", FILE_MODES)
every_mode = pytest.mark.parametrize("mode", MODES)
every_seeking_mode = pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "streamed"])


@functools.cache
def service():
    """Two real workers, until this process ends."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    with mock.patch("subprocess.Popen", Python):
        return stack.enter_context(local_cluster(2, allow_unauthenticated_access=True))


def open_in(mode, files, *, tuning=None, **keywords):
    tuning = Tuning(
        **{"portable": {"reader": "portable"}, "compiled": {"parser": "compiled"}}.get(mode, {}), **tuning or {}
    )
    options = {"streamed": {"index": False}, "cached": {"cache": True}}.get(mode, {})
    return parsed_tfrecords(
        files, tuning=tuning, service=service() if mode == "service" else None, **options | keywords
    )
