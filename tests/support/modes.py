"""Every way of reading."""

import atexit
import contextlib
import functools
from unittest import mock

import pytest

from keras_dsops import Tuning, parsed_tfrecords
from keras_dsops.service import local_cluster
from tests.support.core import open_core
from tests.support.processes import Forked

FILE_MODES = ["fast", "portable", "streamed"]
MODES = [*FILE_MODES, "compiled", "cached", "service"]
every_file_mode = pytest.mark.parametrize("mode", FILE_MODES)
every_mode = pytest.mark.parametrize("mode", MODES)
every_seeking_mode = pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "streamed"])
LOADER_MODES = ["numpy", "numpy cached", "numpy streamed"]


@functools.cache
def service():
    """Two real workers, until this process ends."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    with mock.patch("subprocess.Popen", Forked):
        return stack.enter_context(local_cluster(2, allow_unauthenticated_access=True))


def core_of(mode, files, *, tuning=None, **keywords):
    """What the mode must equal. Only streaming and a service have orders of their own."""
    options = {"index": "streamed" not in mode, "service": service() if mode == "service" else None}
    return open_core(files, tuning=Tuning(**tuning or {}), **options | keywords)


def open_in(mode, files, *, tuning=None, **keywords):
    tuning = Tuning(
        **{"portable": {"reader": "portable"}, "compiled": {"parser": "compiled"}}.get(mode, {}), **tuning or {}
    )
    options = {"streamed": {"index": False}, "cached": {"cache": True}}.get(mode.split()[-1], {})
    options["format"] = "numpy" if mode in LOADER_MODES else "tf"
    return parsed_tfrecords(
        files, tuning=tuning, service=service() if mode == "service" else None, **options | keywords
    )
