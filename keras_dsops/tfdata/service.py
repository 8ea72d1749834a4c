"""Runs an epoch's windows on a tf.data service, and makes sure that each batch arrives once.

Every batch carries its step number. The trainer ticks the numbers off the plan, drops repeats, and sends the
windows that still lack batches round again.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.catalog.shards import Shard
from keras_dsops.catalog.undecodable import first_undecodable, judges_of
from keras_dsops.messages import warn
from keras_dsops.ops import internals, service_probe, stages
from keras_dsops.ops.common import variant_of
from keras_dsops.ops.python_calls import is_exiting
from keras_dsops.ops.service import refuse_python
from keras_dsops.options import Service, Tuning, parallel_calls
from keras_dsops.plan.blocks import OPEN_FILES
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import Arrangement, BatchSpec, Epoch, Window, WindowPlan, windows_for
from keras_dsops.tfdata.assembly import Assembly
from keras_dsops.tfdata.base import Reading, Source
from keras_dsops.tfdata.chunks import PassStart
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.portable import WINDOW_SPEC, Fingerprints, WindowEncoder, cut_into_chunks, load_window
from keras_dsops.tfdata.seekable import SeekableSource
from keras_dsops.tfdata.service_job import Batch, Ledger, read_job

_MIN_WINDOWS = 16
_FRUITLESS_JOBS = 2
# Every worker is sent the order of every window in a job, so a job has only so many records.
_MOST_WINDOWS_PER_JOB = 256
_RECORDS_PER_JOB = 2**22


def small_enough_to_share(window_bytes: int, shards: Sequence[Shard]) -> int:
    """A worker takes a whole window at a time, so even small data needs several."""
    return min(window_bytes, sum(shard.counted_bytes for shard in shards) // _MIN_WINDOWS + 1)


class ServiceSource(Source[WindowPlan]):
    def __init__(self, files: SeekableSource, service: Service) -> None:
        super().__init__(files.shards, files.num_records)
        self._files, self._service, self.may_block = files, service, True
        self._fingerprints = Fingerprints(files.layout.indexes)

    def plan(self, batching: BatchSpec) -> WindowPlan:
        # A worker unpacks a compressed file from its start for every window, so a window takes few of them.
        size, largest = self._files.window_bytes, max(shard.counted_bytes for shard in self.shards)
        return EpochPlan(self._files.layout.blocks, batching, size, min(max(2 * size // largest, 2), OPEN_FILES))

    def direct(self) -> SeekableSource:
        return self._files

    def describe(self) -> dict[str, str]:
        return self._files.describe() | {"service": self._service.address}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"service": True}

    def cause_of_unfixed_order(self, batching: BatchSpec) -> str | None:
        return "`service` with `shuffle=True`" if batching.shuffle else None

    def ways_to_speed_up(self, parser: Parser, tuning: Tuning) -> list[str]:
        return ["more service workers"]

    def batches(self, reading: Reading[WindowPlan], assembly: Assembly, start: PassStart) -> tf.data.Dataset:
        # Batches are matched to their step numbers by position.
        in_order = dataclasses.replace(reading.tuning, deterministic=True)
        one_step_each = dataclasses.replace(reading.chunking, batches=reading.chunking.elements)
        reading = dataclasses.replace(reading, tuning=in_order, chunking=one_step_each)
        assembly = dataclasses.replace(assembly, tuning=in_order, chunking=one_step_each)
        work = _Work(reading, assembly)
        trainer = _Trainer(self._service, work, {shard.path for shard in self.shards})

        def one_pass(epoch: Epoch, first_step: int) -> Iterator[Batch]:
            encoder = WindowEncoder(self._files.layout, self._fingerprints, reading.chunking.batches)
            try:
                yield from trainer.receive(reading, encoder, epoch, first_step)
            except (ValueError, tf.errors.OpError) as error:  # A worker cannot say which record it failed to decode.
                judges = judges_of(reading.parser.features)
                is_about_values = isinstance(error.__cause__ or error, tf.errors.InvalidArgumentError)
                if judges and is_about_values and (fault := first_undecodable(self.shards, judges)):
                    raise fault.error() from None
                raise

        batches = start.from_python(one_pass, work.batch_spec, eager=True)
        batches = batches if work.is_augmented else assembly.augmented(batches, start, reading.share)
        return assembly.finished(batches if work.is_transformed else assembly.transformed(batches)).prefetch(2)


class _Work:
    """The graph that workers run, traced once. It gives each batch with its step."""

    def __init__(self, reading: Reading[WindowPlan], assembly: Assembly) -> None:
        self.is_augmented = self.is_transformed = False

        def run_window(epoch_seed: tf.Tensor, fields: tf.Tensor) -> tf.data.Dataset:
            window = {
                name: tf.ensure_shape(tf.io.parse_tensor(fields[number], spec.dtype), spec.shape)
                for number, (name, spec) in enumerate(WINDOW_SPEC.items())
            }
            start, transform = PassStart(epoch_seed, window["first_step"]), assembly.transform
            records = cut_into_chunks(load_window(window, reading.tuning.cycle_length))
            arrangements = tf.data.Dataset.from_tensors(Arrangement(*(window[name] for name in Arrangement._fields)))
            batches = assembly.batches(reading.parsed(records), start, arrangements if assembly.arranger else None)
            if assembly.augment is None or assembly.augment.can_run_on_workers(batches.element_spec):
                batches, self.is_augmented = assembly.augmented(batches, start, reading.share), True
            if self.is_augmented and transform and transform.can_run_on_workers(batches.element_spec):
                batches = transform.over_seeded(
                    batches, start.step_seeds(reading.share), parallel_calls(reading.tuning)
                )
                self.is_transformed = True
            return tf.data.Dataset.zip(assembly.with_thread_limit(batches), start.steps())

        def run_windows(epoch_seed: tf.Tensor, windows: tf.Tensor) -> tf.Tensor:
            with internals.tracing(own_code=True):
                each = tf.data.Dataset.from_tensor_slices(windows)
                self._traced = stages.flat_map(each, lambda fields: run_window(epoch_seed, fields))
            return variant_of(self._traced)

        with tf.init_scope():
            signature = (tf.TensorSpec([], tf.int64), tf.TensorSpec([None, len(WINDOW_SPEC)], tf.string))
            self._make = tf.function(run_windows, autograph=False).get_concrete_function(*signature)
            refuse_python(self.dataset(0, []))
        self.batch_spec = self._traced.element_spec[0]

    def dataset(self, epoch_seed: int, windows: list[dict[str, np.ndarray]]) -> tf.data.Dataset:
        fields = [
            tf.io.serialize_tensor(tf.constant(window[name], spec.dtype)).numpy()
            for window in windows
            for name, spec in WINDOW_SPEC.items()
        ]
        table = tf.constant(fields, tf.string, [len(windows), len(WINDOW_SPEC)])
        variant = self._make(tf.constant(epoch_seed, tf.int64), table)
        return stages.untuned(internals.VariantDataset(variant, self._traced.element_spec))


class _Trainer:
    """Sends windows to the service, job by job, and does their work itself while the service is gone."""

    def __init__(self, service: Service, work: _Work, paths: set[str]) -> None:
        self._service, self._work, self._paths = service, work, paths
        self._address = service_probe.split_address(service.address)[1]
        self._is_gone = False

    def receive(
        self, reading: Reading[WindowPlan], encoder: WindowEncoder, epoch: Epoch, first_step: int
    ) -> Iterator[Batch]:
        windows = windows_for(reading.plan, epoch, first_step, reading.share)
        capacity = max(reading.tuning.memory_budget // reading.chunking.batch_bytes, 1)
        has_warned, workers = False, set[str]()
        while group := _next_job(windows, len(workers)):
            ledger = Ledger(group, not (reading.plan.batch_spec.shuffle and reading.chunking.is_cut), capacity)
            fruitless, was_lost = 0, False
            while (missing := ledger.open_windows()) and not is_exiting():
                workers = self._find_workers(fruitless)
                if workers and was_lost and not has_warned:
                    warn(f"The tf.data service at {self._address!r} lost a worker's batches, which are being redone.")
                    has_warned = True
                work, received = self._work.dataset(epoch.seed, list(map(encoder.encode, missing))), ledger.received
                with contextlib.closing(
                    read_job(work, self._service, workers, self._paths) if workers else _read_here(work)
                ) as batches:
                    was_lost = yield from ledger.tick_off(batches)
                fruitless = 0 if ledger.received > received else fruitless + 1

    def _find_workers(self, fruitless: int) -> set[str]:
        """None, if the service is gone and the trainer is to take over."""
        try:
            if fruitless >= _FRUITLESS_JOBS:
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


def _next_job(windows: Iterator[Window], workers: int) -> list[Window]:
    """However many records they hold, there are enough windows to keep each worker busy."""
    group, records = [], 0
    for window in itertools.islice(windows, _MOST_WINDOWS_PER_JOB):
        group.append(window)
        records += len(window.order) + window.arrangement.pieces.size
        if records >= _RECORDS_PER_JOB and len(group) >= 2 * workers:
            break
    return group
