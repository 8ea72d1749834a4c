"""A tf.data service on this machine."""

from keras_dsops.service.cluster import local_cluster

__all__ = ["local_cluster"]
