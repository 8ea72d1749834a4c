"""The private parts of Keras that are used."""

import collections
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from keras_dsops.internals.of_tensorflow import is_default_strategy, spec_of_one_replica

Steps = Iterator[tuple[int, int, Any]]


def replace_first_build(model: Any, build: Callable[[Any], None]) -> None:
    """Has `build(element_spec)` called where Keras would read a batch and average it over the replicas."""
    stock = model._maybe_symbolic_build

    def from_specs(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or is_default_strategy(model.distribute_strategy):
            stock(iterator, data_batch)
        elif any(model._get_unbuilt_components()):
            build(spec_of_one_replica(iterator.data_adapter.get_tf_dataset().element_spec))

    model._maybe_symbolic_build = from_specs


def pass_inputs_unconverted(layer: Any) -> None:
    """Keras would convert a layer's input to the backend's tensors, which JAX and torch cannot do for strings."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def _keras_locals(calls: Sequence[str] = ("fit", "evaluate", "predict")) -> Mapping[str, Any]:
    """The variables of the `fit`, `evaluate` or `predict` call that this one is inside."""
    frame = inspect.currentframe()
    while frame:
        in_trainer = frame.f_globals.get("__name__", "").startswith("keras.src.backend.")
        if in_trainer and frame.f_code.co_name in calls:
            return frame.f_locals
        frame = frame.f_back
    return {}


def model_that_asks() -> Any:
    """The model, if Keras called our caller directly to set up its input; else `None`.

    Keras has no hook for this, and it is the one moment at which both the model and the data are known.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("keras_dsops.", "tensorflow.python.autograph.")):
        frame = frame.f_back
    is_keras = frame and frame.f_globals.get("__name__", "").startswith("keras.src.trainers.")
    return _keras_locals().get("self") if is_keras else None


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


class EpochLoop:
    """The object that hands out the steps of the `fit` that is running, which Keras does not show to callbacks."""

    def __init__(self) -> None:
        if (loop := _keras_locals(["fit"]).get("epoch_iterator")) is None:
            raise RuntimeError("This callback works only in Keras's own `model.fit`.")
        self._reference = weakref.ref(loop)  # It holds an iterator, whose threads should end with `fit`.
        self.arguments = {"steps_per_epoch": loop.steps_per_epoch, "steps_per_execution": loop.steps_per_execution}
        self.dataset: Any = getattr(loop.data_adapter, "_dataset", None)

    @property
    def _loop(self) -> Any:
        return self._reference()

    @property
    def length(self) -> int | None:
        """The number of batches in what `fit` was given, if that is known."""
        return self._loop.data_adapter.num_batches

    @property
    def keeps_iterator(self) -> bool:
        """After an epoch: whether the next carries on where it stopped."""
        loop = self._loop
        return bool(loop.steps_per_epoch and loop._current_iterator is not None and loop._steps_seen)

    def is_running(self) -> bool:
        return self._loop is not None and _keras_locals(["fit"]).get("epoch_iterator") is self._loop

    def wrap_next_epoch(self, wrapper: Callable[[Callable[[], Steps]], Steps], innermost: bool = False) -> None:
        """`wrapper` gets the function that starts the epoch's steps. A step is (first, last, iterator)."""
        loop = self._loop
        wrappers = vars(loop).setdefault("_keras_dsops_wrappers", [])
        wrappers.insert(0 if innermost else len(wrappers), wrapper)

        def once() -> Steps:
            del loop._enumerate_iterator, loop._keras_dsops_wrappers
            steps = loop._enumerate_iterator
            for each in wrappers:
                steps = functools.partial(each, steps)
            return steps()

        loop._enumerate_iterator = once

    def resume(self, seen_before: int, step: int, then: Callable[[], None]) -> None:
        """Starts the next epoch at `step`, with no batch read. Earlier epochs took `seen_before` batches."""

        def skipping(steps: Callable[[], Steps]) -> Steps:
            loop = self._loop
            if loop.steps_per_epoch:
                loop._current_iterator, loop._steps_seen = iter(loop._get_iterator()), seen_before
            remaining = steps()
            collections.deque(itertools.islice(remaining, step // loop.steps_per_execution), 0)
            then()
            return remaining

        self.wrap_next_epoch(skipping, innermost=True)

    def ran_out(self) -> None:
        """Has Keras do what it does when a step finds no batch."""
        with self._loop.catch_stop_iteration():
            raise StopIteration
