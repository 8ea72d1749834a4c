"""Runs an epoch's windows on a tf.data service, and makes sure that each batch arrives once.

Every batch carries its step number. The trainer ticks the numbers off the plan, drops repeats, and sends the
windows that still lack batches round again.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.loader.row_plans import RowPlan, row_plan
from keras_dsops.messages import DataError, warn
from keras_dsops.ops import internals, service_probe, stages
from keras_dsops.ops.python_calls import is_exiting
from keras_dsops.ops.service import refuse_python
from keras_dsops.ops.stages import variant_of
from keras_dsops.options import Service, parallel_calls
from keras_dsops.plan.window import Arrangement, Epoch, Window
from keras_dsops.tfdata.iterator import PlainIterator
from keras_dsops.tfdata.passes import PassStart, passes
from keras_dsops.tfdata.pipeline import ROW_PLANS_SPEC, Pipeline
from keras_dsops.tfdata.portable import WINDOW_SPEC, cut_into_chunks
from keras_dsops.tfdata.service_job import Batch, Ledger, read_job

_ROW_FIELDS = [f"row_plan/{name}" for name in ("chunk_starts", *RowPlan._fields)]
_WORK_SPEC = WINDOW_SPEC | dict(zip(_ROW_FIELDS, tf.nest.flatten(ROW_PLANS_SPEC), strict=True))
_FRUITLESS_JOBS = 2
# Every worker is sent the order of every window in a job, so a job has only so many records.
_MOST_WINDOWS_PER_JOB = 256
_RECORDS_PER_JOB = 2**22


class ServicePipeline(Pipeline):
    """Its first stages run on the workers. Whatever of `augment` and `transform` cannot be sent to them runs here."""

    source: Any
    _is_service_gone = False

    def one_pass(self, start: PassStart) -> tf.data.Dataset:
        self._work = work = _Work(self)
        batches = start.from_python(self._run_jobs, work.element_spec, eager=True)
        batches = batches if work.runs_augment else self.augmented(batches, start)
        return self.finished(batches if work.runs_transform else self.transformed(batches), start).prefetch(2)

    @property
    def _service(self) -> Service:
        service: Any = self.description.arguments.service
        return service

    def _run_jobs(self, epoch: Epoch, first_step: int) -> Iterator[Batch]:
        """Sends windows to the service, job by job, and does their work here while the service is gone."""
        description, encoder = self.description, self.source.new_encoder()
        windows, paths = description.windows(epoch, first_step), {shard.path for shard in description.reader.shards}
        in_order = not (description.batch_spec.shuffle and self.chunking.is_cut)
        capacity = max(description.tuning.memory_budget // self.chunking.batch_bytes, 1)
        address, has_warned, workers = service_probe.split_address(self._service.address)[1], False, set[str]()
        seed = epoch.seed ^ description.seed_salt

        def encode(window: Window) -> dict[str, np.ndarray]:
            rows = window.chunk_starts(self.chunking.batches), *row_plan(description, epoch, window)
            return encoder.encode(window) | dict(zip(_ROW_FIELDS, rows, strict=True))

        while group := _next_job(windows, len(workers)):
            ledger, fruitless, was_lost = Ledger(group, in_order, capacity), 0, False
            while (missing := ledger.open_windows()) and not is_exiting():
                workers = self._find_workers(address, fruitless)
                if workers and was_lost and not has_warned:
                    warn(f"The tf.data service at {address!r} lost a worker's batches, which are being redone.")
                    has_warned = True
                work, received = self._work.dataset(seed, list(map(encode, missing))), ledger.received
                batches = read_job(work, self._service, workers, paths) if workers else _read_here(work)
                with contextlib.closing(batches), self._naming_records(epoch, ledger):
                    was_lost = yield from ledger.tick_off(batches)
                fruitless = 0 if ledger.received > received else fruitless + 1

    @contextlib.contextmanager
    def _naming_records(self, epoch: Epoch, ledger: Ledger) -> Iterator[None]:
        """A worker cannot say which record it has failed on. So this process redoes the open steps, and fails too."""
        try:
            yield
        except (ValueError, tf.errors.OpError) as error:
            if isinstance(error.__cause__ or error, tf.errors.InvalidArgumentError) and self._can_name_records:
                steps = ledger.open_steps()
                functions = dict.fromkeys(("service", "augment", "transform", "label_transform"))
                here = Pipeline(self.description.with_arguments(**functions))
                redone = passes(lambda: (epoch, steps.start), here.one_pass, None).take(len(steps))
                try:
                    for _ in PlainIterator(redone, may_block=False):
                        pass
                except DataError as named:
                    raise DataError(str(named)) from None
            raise

    @property
    def _can_name_records(self) -> bool:
        return bool(self.parser.encoded_features or self.description.record_transform)

    def _find_workers(self, address: str, fruitless: int) -> set[str]:
        """None, if the service is gone and this process is to take over."""
        try:
            if fruitless >= _FRUITLESS_JOBS:
                raise ConnectionError(f"The tf.data service at {address!r} delivers nothing.")
            workers = service_probe.wait_for_workers(address, 0 if self._is_service_gone else self._service.timeout)
        except ConnectionError as error:
            if self._service.on_failure == "raise":
                raise
            if not self._is_service_gone:
                warn(f"{error} Its work is being redone on the trainer, until the service is back.")
            workers = set()
        self._is_service_gone = not workers
        return workers


class _Work:
    """The graph that workers run, traced once. It gives each batch with its step."""

    def __init__(self, pipeline: ServicePipeline) -> None:
        self.runs_augment = self.runs_transform = False
        description, source, transform = pipeline.description, pipeline.source, pipeline.transform

        def run_window(epoch_seed: tf.Tensor, fields: tf.Tensor) -> tf.data.Dataset:
            window = {
                name: tf.ensure_shape(tf.io.parse_tensor(fields[number], spec.dtype), spec.shape)
                for number, (name, spec) in enumerate(_WORK_SPEC.items())
            }
            start = PassStart(epoch_seed, window["first_step"])
            chunks = source.parsed(cut_into_chunks(source.load(window)).prefetch(1))
            arrangements = tf.data.Dataset.from_tensors(Arrangement(*(window[name] for name in Arrangement._fields)))
            rows = tf.nest.pack_sequence_as(ROW_PLANS_SPEC, [window[name] for name in _ROW_FIELDS])
            plans = tf.data.Dataset.from_tensors(rows) if description.has_row_plans else None
            batches = pipeline.batches(chunks, arrangements if description.plan.arranger else None, plans)
            if pipeline.augment is None or pipeline.augment.can_run_on_workers(batches.element_spec):
                batches, self.runs_augment = pipeline.augmented(batches, start), True
            if self.runs_augment and transform and transform.can_run_on_workers(batches.element_spec):
                seeds = start.step_seeds(description.share)
                batches = transform.over_seeded(batches, seeds, parallel_calls(description.tuning))
                self.runs_transform = True
            return tf.data.Dataset.zip(pipeline.with_thread_limit(batches), start.steps())

        def run_windows(epoch_seed: tf.Tensor, windows: tf.Tensor) -> tf.Tensor:
            with internals.tracing(own_code=True):
                each = tf.data.Dataset.from_tensor_slices(windows)
                self._traced = stages.flat_map(each, lambda fields: run_window(epoch_seed, fields))
            return variant_of(self._traced)

        with tf.init_scope():
            signature = (tf.TensorSpec([], tf.int64), tf.TensorSpec([None, len(_WORK_SPEC)], tf.string))
            self._make = tf.function(run_windows, autograph=False).get_concrete_function(*signature)
            refuse_python(self.dataset(0, []))
        self.element_spec = self._traced.element_spec[0]

    def dataset(self, epoch_seed: int, windows: list[dict[str, np.ndarray]]) -> tf.data.Dataset:
        fields = [
            tf.io.serialize_tensor(tf.constant(window[name], spec.dtype)).numpy()
            for window in windows
            for name, spec in _WORK_SPEC.items()
        ]
        table = tf.constant(fields, tf.string, [len(windows), len(_WORK_SPEC)])
        variant = self._make(tf.constant(epoch_seed, tf.int64), table)
        return stages.untuned(internals.VariantDataset(variant, self._traced.element_spec))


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
