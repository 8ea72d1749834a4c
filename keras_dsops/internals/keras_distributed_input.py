"""How Keras takes in a distributed dataset, and how to keep it from doing so unnoticed."""

from typing import Any

from tensorflow.python.distribute import input_lib

from keras_dsops.internals.tensorflow_data import DistributedDataset


class GuardedInput(input_lib._IterableInput):
    """Distributed input that Keras accepts only if `admits_keras` says so. Custom loops can always read it.

    Keras recognises distributed input by the names of the bases of its `__class__`. This class has none of those
    names, and shows Keras one that has only when the model is known. Otherwise Keras raises "Unrecognized data
    type", with the input's `repr`. So a failure to find the model is an error, and never a wrong result.
    """

    def __init__(self) -> None:
        pass

    def admits_keras(self) -> bool:
        raise NotImplementedError

    def for_model(self, model: Any) -> "GuardedInput":
        """The same data, in the form that a prepared model reads. It always admits Keras."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DistributedDataset if self.admits_keras() else type(self)


def claim_input_before_build(model: Any) -> None:
    """Has `fit` and `evaluate` read `for_model` of their input, even in a call that is already under way."""
    build = model._maybe_symbolic_build

    def claim_and_build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and isinstance(iterator._distributed_dataset, GuardedInput):
            iterator._distributed_dataset = iterator._distributed_dataset.for_model(model)
        build(iterator, data_batch)

    model._maybe_symbolic_build = claim_and_build
