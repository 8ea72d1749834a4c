"""These are set here, before any module of the tests can import TensorFlow or Keras."""

import os
import pathlib

SETUP = os.environ.get("TEST_SETUP")
_ROOT = str(pathlib.Path(__file__).parents[1])

os.environ["KERAS_BACKEND"] = SETUP if SETUP in ("jax", "torch") else "tensorflow"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["PYTHONPATH"] = os.pathsep.join([_ROOT, os.environ.get("PYTHONPATH", _ROOT)])
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its rewriting of graphs costs more than tiny models gain.
if SETUP in ("jax", "torch"):
    os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
if SETUP != "gpu":  # The other tests, and the processes they start, expect a CPU's devices and rounding.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")
