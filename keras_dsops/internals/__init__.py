"""Every use of a private part of TensorFlow or Keras. `tests/test_internals.py` fails when one moves."""

from keras_dsops.internals.of_keras import (
    EpochLoop,
    model_that_asks,
    pass_inputs_unconverted,
    replace_first_build,
    set_initial_epoch,
)
from keras_dsops.internals.of_tensorflow import (
    CancellationManager,
    DistributedDataset,
    EagerIterator,
    VariantDataset,
    batchwise_steps,
    compose_features,
    from_tensor_list,
    is_default_strategy,
    output_signature,
    per_replica,
    per_replica_spec,
    spec_of_one_replica,
    to_tensor_list,
    trace,
    tracing,
)

__all__ = [
    "CancellationManager",
    "DistributedDataset",
    "EagerIterator",
    "EpochLoop",
    "VariantDataset",
    "batchwise_steps",
    "compose_features",
    "from_tensor_list",
    "is_default_strategy",
    "model_that_asks",
    "output_signature",
    "pass_inputs_unconverted",
    "per_replica",
    "per_replica_spec",
    "replace_first_build",
    "set_initial_epoch",
    "spec_of_one_replica",
    "to_tensor_list",
    "trace",
    "tracing",
]
