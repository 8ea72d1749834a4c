"""Feed Keras 3 from TFRecord files: no spec, no tuning, every record once an epoch."""

import os as _os
import sys as _sys

__version__ = "0.2.0"
__all__ = [
    "Boxes",
    "Bucket",
    "ClassLabel",
    "Damage",
    "DataError",
    "Image",
    "Mask",
    "Pack",
    "Padded",
    "RecordDataset",
    "Schema",
    "Service",
    "Skip",
    "Split",
    "Tensor",
    "Tuning",
    "__version__",
    "build_index",
    "callbacks",
    "distribute",
    "export",
    "from_tfds",
    "infer_schema",
    "layers",
    "mix",
    "ops",
    "parsed_tfrecords",
    "prepare_model",
    "service",
    "verify",
    "write_tfrecords",
]


def _is_command_line() -> bool:
    """The command answers `--help` without TensorFlow, which takes seconds to import."""
    program = _os.path.basename(_sys.argv[0]) if _sys.argv else ""
    if program == "-m":
        return _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__
    return program in ("keras-dsops", "keras-dsops.exe")


if not _is_command_line():
    from keras_dsops import callbacks, layers, ops, service
    from keras_dsops.catalog.indexing import build_index
    from keras_dsops.catalog.infer import infer_schema
    from keras_dsops.catalog.verify import verify
    from keras_dsops.dataset.factory import parsed_tfrecords
    from keras_dsops.dataset.mixing import mix
    from keras_dsops.dataset.record_dataset import RecordDataset
    from keras_dsops.distribution.distribute import distribute
    from keras_dsops.distribution.model import prepare_model
    from keras_dsops.features.boxes import Boxes
    from keras_dsops.features.class_label import ClassLabel
    from keras_dsops.features.image import Image
    from keras_dsops.features.mask import Mask
    from keras_dsops.features.padded import Padded
    from keras_dsops.features.tensor import Tensor
    from keras_dsops.messages import DataError
    from keras_dsops.options import Bucket, Pack, Service, Skip, Split, Tuning
    from keras_dsops.records.framing import Damage
    from keras_dsops.schema.schema import Schema
    from keras_dsops.serving import export
    from keras_dsops.tfds.loading import from_tfds
    from keras_dsops.writing.writer import write_tfrecords
