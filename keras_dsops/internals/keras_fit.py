"""The private parts of Keras that are used."""

import collections
import functools
import inspect
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import keras

from keras_dsops.internals.tensorflow_data import is_default_strategy, spec_of_one_replica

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


def _keras_locals(
    calls: Sequence[str] = ("fit", "evaluate", "predict"), frame: FrameType | None = None
) -> Mapping[str, Any]:
    """The variables of the `fit`, `evaluate` or `predict` call that this one, or `frame`, is inside."""
    frame = frame or inspect.currentframe()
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


def training_data_if_in_callback() -> Any:
    """What the nearest `fit` trains on, if this call comes from one of its callbacks; else `None`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module == keras.callbacks.CallbackList.__module__:
            loop = _keras_locals(["fit"]).get("epoch_iterator")
            return None if loop is None else _dataset_of(loop)
        if module.startswith("keras.src.backend.") and frame.f_code.co_name == "fit":
            break
    return None


def data_of_main_thread() -> Any:
    """What Keras is reading there, if anything."""
    loop = _keras_locals(frame=sys._current_frames().get(threading.main_thread().ident or 0)).get("epoch_iterator")
    return None if loop is None else _dataset_of(loop)


def _dataset_of(loop: Any) -> Any:
    return getattr(loop.data_adapter, "_dataset", None)


def running_callback_list() -> keras.callbacks.CallbackList:
    """The callbacks of the `fit` that is running."""
    return _keras_locals(["fit"])["callbacks"]


def _call_in_step(callbacks: keras.callbacks.CallbackList) -> None:
    """On JAX and torch, Keras may report a step from another thread, while later steps already run."""
    callbacks._async_train = False
    for each in callbacks.callbacks:
        if isinstance(each, keras.callbacks.CallbackList):
            _call_in_step(each)


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


class EpochLoop:
    """The object that hands out the steps of the `fit` that is running, which Keras does not show to callbacks.

    From the moment that one is made, the callbacks of that `fit` are called between its steps.
    """

    def __init__(self) -> None:
        fit = _keras_locals(["fit"])
        if (loop := fit.get("epoch_iterator")) is None:
            raise RuntimeError("This callback works only in Keras's own `model.fit`.")
        self._reference = weakref.ref(loop)  # It holds an iterator, whose threads should end with `fit`.
        self.arguments = {"steps_per_epoch": loop.steps_per_epoch, "steps_per_execution": loop.steps_per_execution}
        self.dataset: Any = _dataset_of(loop)
        self.epochs: int = fit["epochs"]
        # Keras makes an adapter for the validation data only when it first validates.
        self.validation_data: Any = None if fit["validation_data"] is None else fit["val_x"]
        self.validation_steps: int | None = fit["validation_steps"]
        _call_in_step(fit["callbacks"])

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

    @property
    def reads_ahead(self) -> bool:
        """Whether Keras itself asks for batches before their step."""
        if keras.backend.backend() == "jax":
            return self._loop.steps_per_execution > 1 or sys.modules["jax"].default_backend() != "cpu"
        return keras.backend.backend() == "tensorflow" and not is_default_strategy(self._loop._distribute_strategy)

    def memory(self) -> dict[str, Any]:
        """What Keras carries from one epoch to the next: the length that it found, and whether an iterator is open."""
        return {"length": self._loop._num_batches, "has_iterator": self._loop._current_iterator is not None}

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

    def resume(
        self, seen_before: int, step: int, then: Callable[[], None], memory: Mapping[str, Any] | None = None
    ) -> None:
        """Starts the next epoch at `step`, with no batch read.

        Args:
            seen_before: The batches that earlier epochs took from the present iterator.
            step: The steps of this epoch that are done.
            then: Called once any iterator that the interrupted run had open is open again.
            memory: What `memory()` gave in the interrupted run.
        """

        def skipping(steps: Callable[[], Steps]) -> Steps:
            loop = self._loop
            if memory and loop._num_batches is None:
                loop._num_batches = memory["length"]
            if loop.steps_per_epoch and (not memory or memory["has_iterator"]):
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
