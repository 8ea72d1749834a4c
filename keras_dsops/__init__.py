"""Feed Keras 3 from TFRecord files: no spec, no tuning, every record once an epoch."""

from keras_dsops import ops
from keras_dsops.catalog.indexing import build_index
from keras_dsops.catalog.infer import infer_schema
from keras_dsops.options import Skip, Tuning
from keras_dsops.pipeline.dataset import RecordDataset
from keras_dsops.pipeline.factory import parsed_tfrecords
from keras_dsops.schema.features import Image, Tensor
from keras_dsops.schema.schema import Schema

__all__ = [
    "Image",
    "RecordDataset",
    "Schema",
    "Skip",
    "Tensor",
    "Tuning",
    "build_index",
    "infer_schema",
    "ops",
    "parsed_tfrecords",
]
