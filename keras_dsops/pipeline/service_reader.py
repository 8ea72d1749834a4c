"""Runs an epoch's windows on a tf.data service, and makes sure that each batch arrives once.

Every batch carries its step number. The trainer ticks the numbers off the plan, drops repeats, and sends the
windows that still lack batches round again.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.messages import warn
from keras_dsops.ops import service_probe, stages
from keras_dsops.ops.common import variant_of
from keras_dsops.ops.python_calls import is_exiting
from keras_dsops.ops.service import refuse_python
from keras_dsops.options import Service
from keras_dsops.pipeline import portable_reader
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.portable_reader import UNIT_SPEC
from keras_dsops.pipeline.recipe import Recipe
from keras_dsops.pipeline.service_round import read_round
from keras_dsops.plan.epoch import Window

_WINDOWS_PER_ROUND = 256
_FRUITLESS_ROUNDS = 2

Batch = list[tf.Tensor]


class ServiceReader:
    """`to_batches(chunks, key, steps)` is the part of the pipeline that runs on the workers after reading."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        service: Service,
        to_batches: Callable[[tf.data.Dataset, tf.Tensor, tf.data.Dataset], tf.data.Dataset],
    ) -> None:
        self._recipe, self._layout, self._service = recipe, layout, service
        self._address = service_probe.split_address(service.address)[1]
        self._paths = {source.path for source in recipe.sources}
        self._is_gone = False

        def run_unit(key: tf.Tensor, fields: tf.Tensor) -> tf.data.Dataset:
            unit = {
                name: tf.ensure_shape(tf.io.parse_tensor(fields[number], spec.dtype), spec.shape)
                for number, (name, spec) in enumerate(UNIT_SPEC.items())
            }
            chunks = portable_reader.cut(portable_reader.load_unit(unit, recipe.tuning.cycle_length), recipe.chunk_rows)
            steps = tf.data.Dataset.range(unit["first_step"], 2**62)
            return tf.data.Dataset.zip(to_batches(chunks, key, steps), steps)

        def work(key: tf.Tensor, units: tf.Tensor) -> tf.Tensor:
            with internals.tracing(own_code=True):
                self._traced = stages.flat_map(
                    tf.data.Dataset.from_tensor_slices(units), lambda fields: run_unit(key, fields)
                )
            return variant_of(self._traced)

        with tf.init_scope():
            signature = (tf.TensorSpec([], tf.int64), tf.TensorSpec([None, len(UNIT_SPEC)], tf.string))
            self._make_work = tf.function(work, autograph=False).get_concrete_function(*signature)
            refuse_python(self._work(0, []))

    def dataset(self, key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
        return stages.from_python(self._epoch, [key, start], self._traced.element_spec[0], eager=True)

    def _work(self, key: int, windows: list[Window]) -> tf.data.Dataset:
        units = (portable_reader.describe_unit(self._layout, window) for window in windows)
        fields = [
            tf.io.serialize_tensor(tf.constant(unit[n], s.dtype)).numpy()
            for unit in units
            for n, s in UNIT_SPEC.items()
        ]
        variant = self._make_work(
            tf.constant(key, tf.int64), tf.constant(fields, tf.string, [len(windows), len(UNIT_SPEC)])
        )
        return stages.untuned(internals.VariantDataset(variant, self._traced.element_spec))

    def _epoch(self, key: int, start: int) -> Iterator[Batch]:
        recipe = self._recipe
        windows = recipe.plan(self._layout).windows(recipe.order_key(key), start)
        has_warned = False
        while group := list(itertools.islice(windows, _WINDOWS_PER_ROUND)):
            ledger = _Ledger(group, not recipe.shuffle, max(recipe.tuning.memory_budget // recipe.batch_bytes, 1))
            fruitless, was_lost = 0, False
            while (missing := ledger.open_windows()) and not is_exiting():
                workers = self._find_workers(fruitless)
                if workers and was_lost and not has_warned:
                    warn(f"The tf.data service at {self._address!r} lost a worker's batches, which are being redone.")
                    has_warned = True
                work, received = self._work(key, missing), ledger.received
                with contextlib.closing(
                    read_round(work, self._service, workers, self._paths) if workers else _read_here(work)
                ) as batches:
                    was_lost = yield from ledger.tick_off(batches)
                fruitless = 0 if ledger.received > received else fruitless + 1

    def _find_workers(self, fruitless: int) -> set[str]:
        """None, if the service is gone and the trainer is to take over."""
        try:
            if fruitless >= _FRUITLESS_ROUNDS:
                raise ConnectionError(f"The tf.data service at {self._address!r} delivers nothing.")
            workers = service_probe.wait_for_workers(self._address, 0 if self._is_gone else self._service.timeout)
        except ConnectionError as error:
            if self._service.on_failure == "raise":
                raise
            if not self._is_gone:
                warn(f"{error} Its work is being redone on the trainer, until the service is back.")
            workers = set()
        self._is_gone = not workers
        return workers


def _read_here(work: tf.data.Dataset) -> Generator[Batch, None, None]:
    for element in work:
        yield internals.to_tensor_list(work.element_spec, element)


class _Ledger:
    """Lets each step out once: in order if asked, and otherwise with the short batch last."""

    def __init__(self, windows: list[Window], in_order: bool, capacity: int) -> None:
        self._windows, self._in_order, self._capacity = windows, in_order, capacity
        self._missing = {step for window in windows for step in window.steps}
        self._held: dict[int, Batch] = {}
        self._next, self._last = windows[0].steps[0], windows[-1].steps[-1]
        self.received = 0

    def open_windows(self) -> list[Window]:
        return [window for window in self._windows if not self._missing.isdisjoint(window.steps)]

    def tick_off(self, batches: Iterator[Batch]) -> Generator[Batch, None, bool]:
        """Returns whether the batches ran out early."""
        turned_away = set()
        for *batch, number in batches:
            step = int(number)
            if step not in self._missing:
                continue
            if self._in_order and step != self._next and len(self._held) >= self._capacity:
                turned_away.add(step)
                continue
            self._missing.remove(step)
            self.received += 1
            self._held[step] = batch
            yield from self._release(step)
            if not self._missing or self._next in turned_away:
                return False
        return True

    def _release(self, step: int) -> Iterator[Batch]:
        if self._in_order:
            while self._next in self._held:
                self._next += 1
                yield self._held.pop(self._next - 1)
            return
        if step != self._last:
            yield self._held.pop(step)
        if not self._missing:
            yield self._held.pop(self._last)
