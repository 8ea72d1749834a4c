"""These are set here, before any module of the tests can import TensorFlow or Keras."""

import os

os.environ["NO_GCE_CHECK"] = "true"
os.environ["KERAS_BACKEND"] = os.environ.get("TEST_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
