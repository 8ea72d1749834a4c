"""`Resume`."""

import datetime
import signal
import sys
import threading
import time
from typing import Any

import keras
import numpy as np

from keras_dsops import internals
from keras_dsops.callbacks.checkpoints import Checkpoint, CheckpointDirectory
from keras_dsops.distribution.model import build_from_spec
from keras_dsops.distribution.replicas import DistributedDataset
from keras_dsops.distribution.workers import Workers
from keras_dsops.messages import check_int, differences
from keras_dsops.pipeline import position
from keras_dsops.pipeline.dataset import RecordDataset, parts_of
from keras_dsops.pipeline.stream_reader import StreamReader
from keras_dsops.records import paths


class Resume(keras.callbacks.Callback):
    """Saves training as it goes, so that running the same script again carries on from the last saved step.

    It saves weights, optimizer, random state, running metrics and the position in the data: every `save_freq`,
    after each epoch, and on SIGTERM. Run again after the last epoch, `fit` restores the final weights and returns.
    The state of other callbacks is not saved.

    >>> model.fit(train, epochs=10, callbacks=[Resume("ckpt", train, save_freq=500)])

    Args:
        directory: Where the last two checkpoints are kept. All workers must see the same one.
        dataset: The training data. `fit` may get it through `distribute`, `map`, `prefetch`, `repeat` and `take`.
        save_freq: A number of steps, a `datetime.timedelta`, or `"epoch"`.
    """

    def __init__(
        self,
        directory: paths.Path,
        dataset: Any,
        save_freq: int | datetime.timedelta | str = datetime.timedelta(minutes=10),
    ) -> None:
        super().__init__()
        self._dataset: RecordDataset = dataset.origin if isinstance(dataset, DistributedDataset) else dataset
        self._recipe, self._cursor = parts_of(self._dataset)
        position.refuse_unfixed_order(self._recipe)
        self._directory = CheckpointDirectory(paths.absolute(paths.normalise(directory)))
        self._every_seconds = save_freq.total_seconds() if isinstance(save_freq, datetime.timedelta) else None
        self._every_steps = (
            None if self._every_seconds is not None or save_freq == "epoch" else check_int("save_freq", save_freq, 1)
        )
        self._earlier_handler: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._loop = internals.EpochLoop()
        self._length = self._loop.length
        self._repeats = self._check_input(self._loop.dataset)
        self._workers = Workers(getattr(self.model, "distribute_strategy", None))
        if self._workers.is_chief:
            self._directory.prepare()
        # Keras's iterator began at epoch `_origin` of the data, and has given `_seen` batches since.
        self._origin, self._seen = self._cursor.leader.epoch, 0
        self._restored = self._directory.load_latest(discard_torn=self._workers.is_chief)
        self._workers.agree(
            {"checkpoint": self._restored and self._restored.state["fit"]}, "Give all a shared directory."
        )
        if self._restored:
            self._restore(self._restored)
        self._unsaved_steps, self._saved_at, self._is_terminated = 0, time.monotonic(), False
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) != self._on_sigterm
        ):
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def _check_input(self, given: Any) -> bool:
        """Returns whether it repeats."""
        steps: tuple[str, ...] = ()
        if isinstance(given, DistributedDataset):
            steps, given = given.later_steps, given.origin
        found = internals.batchwise_steps(given, self._dataset)
        if found is None:
            raise ValueError(
                "`fit` must get the dataset that `Resume` was given, changed by nothing but `distribute`, `map`, "
                "`prefetch`, `repeat` and `take`. Otherwise steps cannot be matched to records."
            )
        steps = (*reversed(found), *steps)
        if "take" in steps and "repeat" in steps[steps.index("take") :]:
            raise ValueError(
                "`Resume` cannot follow `take` and then `repeat`. Use `steps_per_epoch` in place of `take`."
            )
        return "repeat" in steps

    def _restore(self, checkpoint: Checkpoint) -> None:
        state, model = checkpoint.state, self.model
        seed, _, _ = position.check_position(self._recipe, self._cursor, state["position"])
        if changes := differences(state["fit"]["arguments"], self._loop.arguments, "was", "is"):
            raise ValueError(f"{checkpoint.path!r} was saved with other arguments: {changes}.")
        self._cursor.seek(seed, self._origin, 0)
        self._origin, self._seen = state["fit"]["origin"], state["fit"]["seen"]
        if isinstance(self._recipe.reader, StreamReader):
            self._recipe.reader.records_per_epoch = state["records_per_epoch"]
        if keras.backend.backend() == "tensorflow":
            build_from_spec(model, internals.spec_of_one_replica(self._loop.dataset.element_spec))
        checkpoint.restore("model", model.variables)
        checkpoint.restore("optimizer", _optimizer_variables(model))
        internals.set_initial_epoch(model, state["fit"]["epoch"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._step = epoch, 0
        checkpoint, self._restored = self._restored, None
        if checkpoint and epoch == checkpoint.state["fit"]["epoch"]:
            internals.set_initial_epoch(self.model, None)
            saved, self._step = checkpoint.state["position"], checkpoint.state["fit"]["step"]
            self._cursor.seek(self._cursor.seed, saved["epoch"], saved["step"])
            # Opening an iterator draws from torch's generator, so that is restored afterwards.
            self._loop.resume(
                self._seen - self._step, self._step, lambda: _set_torch_random(checkpoint.values["random"])
            )
            if self._step:
                checkpoint.restore("metrics", self.model.metrics_variables)
        elif not self._seen:
            self._cursor.seek(self._cursor.seed, self._origin, 0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, self._step = batch + 1 - self._step, batch + 1
        self._seen += steps
        self._unsaved_steps += steps
        is_overdue = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        # Saving reads variables from every worker, so all must decide alike.
        is_overdue, is_terminated = self._workers.any(is_overdue, self._is_terminated)
        is_due = is_overdue or is_terminated or self._unsaved_steps >= (self._every_steps or np.inf)
        if is_due and not self._is_at_epoch_end():  # Keras cannot run an epoch that has no step left.
            self._save(self._epoch, self._step, is_terminated)

    def _is_at_epoch_end(self) -> bool:
        length = self._length or (None if self._repeats else self._recipe.known_steps)
        return self._step >= (self._loop.arguments["steps_per_epoch"] or np.inf) or self._seen >= (length or np.inf)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.stop_training and self._step and not self._is_at_epoch_end():
            self._save(epoch, self._step, *self._workers.any(self._is_terminated))
            return
        if not self._loop.keeps_iterator:
            per_pass = self._recipe.known_steps if self._repeats else None
            self._origin += max(-(-min(self._seen, self._length or self._seen) // per_pass), 1) if per_pass else 1
            self._seen = 0
        self._save(epoch + 1, 0, *self._workers.any(self._is_terminated))

    def on_train_end(self, logs: Any = None) -> None:
        internals.set_initial_epoch(self.model, None)
        self._restore_handler(and_terminate=self._is_terminated)

    def _save(self, epoch: int, step: int, and_terminate: bool) -> None:
        model, per_pass = self.model, self._recipe.known_steps
        passes, data_step = (
            divmod(self._seen, per_pass) if self._repeats and per_pass else (0, min(self._seen, per_pass or self._seen))
        )
        state = {
            "position": position.describe_position(self._recipe, self._cursor.seed, self._origin + passes, data_step),
            "records_per_epoch": getattr(self._recipe.reader, "records_per_epoch", None),
            "fit": {
                "epoch": epoch,
                "step": step,
                "origin": self._origin,
                "seen": self._seen,
                "arguments": self._loop.arguments,
            },
        }
        groups = {
            "model": model.variables,
            "optimizer": _optimizer_variables(model),
            "metrics": model.metrics_variables,
        }
        values = {
            group: [np.asarray(keras.ops.convert_to_numpy(v), v.dtype) for v in variables]
            for group, variables in groups.items()
        }
        if self._workers.is_chief:
            self._directory.save(state, values | {"random": _torch_random()})
        self._unsaved_steps, self._saved_at = 0, time.monotonic()
        if and_terminate:
            self._workers.any(True)  # No worker may go before the chief has written.
            self._restore_handler(and_terminate=True)

    def _on_sigterm(self, number: int, frame: Any) -> None:
        self._is_terminated = True
        if not self._loop.is_running():  # An exception ended `fit`, and Keras tells callbacks nothing of that.
            self._restore_handler(and_terminate=True)

    def _restore_handler(self, and_terminate: bool) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
        self._is_terminated = False
        if and_terminate:
            signal.raise_signal(signal.SIGTERM)


def _optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    """A model with its own `train_step`, such as a GAN, may hold several optimizers."""
    optimizers = (value for _, value in sorted(vars(model).items()) if isinstance(value, keras.optimizers.Optimizer))
    return [variable for optimizer in optimizers for variable in optimizer.variables]


def _torch_random() -> list[np.ndarray]:
    """On torch, Dropout draws from the global generators and not from a variable."""
    if keras.backend.backend() != "torch":
        return []
    torch = sys.modules["torch"]
    return [state.numpy() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def _set_torch_random(states: list[np.ndarray]) -> None:
    if states and keras.backend.backend() == "torch":
        torch = sys.modules["torch"]
        on_cpu, *on_gpus = map(torch.tensor, states)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
