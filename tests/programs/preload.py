"""What the fork server imports, once for all the processes that it starts. Nothing here may run an op or a thread."""

import gc

gc.disable()

import keras  # noqa: E402, F401
import numba  # noqa: E402
import pytest  # noqa: E402, F401

from keras_dsops import distribute, parsed_tfrecords  # noqa: E402, F401
from tests.support.processes import spare_the_collector  # noqa: E402

numba.njit(lambda: 0)()  # Its first use costs as much as its import.
spare_the_collector()
