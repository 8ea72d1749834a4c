"""Checks for a machine with GPUs: `make test-gpu`. In any other run, logical CPUs stand in for the GPUs.

Devices can be set up only before TensorFlow first uses one, so nothing here may make a tensor on import.
"""

import pytest
import tensorflow as tf

from tests.support.devices import mirrored_on, use_logical_cpus
from tests.support.setups import SETUP

_MEGABYTES_A_LOGICAL_GPU = 512


@pytest.fixture(scope="session", autouse=True)
def devices():
    """The names of two or more devices, none of which is the host."""
    if SETUP != "gpu":
        return use_logical_cpus(3)[1:]
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        pytest.skip("TensorFlow finds no GPU; on Linux it needs `pip install 'tensorflow[and-cuda]'`")
    if len(gpus) == 1:
        half = tf.config.LogicalDeviceConfiguration(memory_limit=_MEGABYTES_A_LOGICAL_GPU)
        tf.config.set_logical_device_configuration(gpus[0], [half, half])
    else:
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)  # It keeps only three digits.
    return [f"GPU:{number}" for number in range(min(max(len(gpus), 2), 4))]


@pytest.fixture(scope="session")
def strategy(devices):
    return mirrored_on(devices)
