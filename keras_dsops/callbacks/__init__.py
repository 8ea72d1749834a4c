"""Keras callbacks."""

from keras_dsops.callbacks.monitor import InputMonitor
from keras_dsops.callbacks.resume import Resume

__all__ = ["InputMonitor", "Resume"]
