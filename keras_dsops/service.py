"""A tf.data service on this machine."""

from keras_dsops.tools.cluster import local_cluster

__all__ = ["local_cluster"]
