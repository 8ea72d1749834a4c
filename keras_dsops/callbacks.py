"""Keras callbacks."""

from keras_dsops.training.monitor import InputMonitor
from keras_dsops.training.resume import Resume

__all__ = ["InputMonitor", "Resume"]
