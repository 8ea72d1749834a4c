"""TensorFlow's raw dataset ops, typed and guarded, for any `tf.data.Dataset`."""

from keras_dsops.ops.interleave import parallel_interleave
from keras_dsops.ops.intra_op import max_intra_op_parallelism
from keras_dsops.ops.multi_device import MultiDeviceIterator
from keras_dsops.ops.parse import parse_example
from keras_dsops.ops.service import data_service

__all__ = ["MultiDeviceIterator", "data_service", "max_intra_op_parallelism", "parallel_interleave", "parse_example"]
