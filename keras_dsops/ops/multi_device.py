"""The MultiDeviceIterator family."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.messages import check_int, listing
from keras_dsops.ops import internals, stages
from keras_dsops.ops.common import check_dataset, require, variant_of
from keras_dsops.ops.rows import rows_of

HOST = "/device:CPU:0"
# What a GPU can be handed. Strings, variants (ragged, sparse), and quantised and 8-bit float types stay on the host.
_DEVICE_TYPES = frozenset(
    {tf.bool, tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.complex64, tf.complex128}
    | {tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64}
)
_by_handle: "weakref.WeakValueDictionary[bytes, _Shards]" = weakref.WeakValueDictionary()


class MultiDeviceIterator(tf.distribute.DistributedIterator):
    """Deals a dataset's elements to devices in turn, and prefetches them there.

    Each step gives one element for every device: per-replica values for `strategy.run` if it was built from a
    strategy, else a list. If the dataset ends within a step, the other devices get empty batches; where the
    elements' shapes rule that out, it is an error. It works eagerly and in a `tf.function`. Elements that hold a
    string, or a ragged or sparse tensor, are prefetched on the host.

    >>> iterator = MultiDeviceIterator(per_replica_batches, strategy)
    >>> for batch in iterator:
    ...     strategy.run(train_step, args=(batch,))

    Args:
        dataset: The elements, already of the size that one device takes.
        devices: Names of logical devices, or a strategy, whose devices on this worker are used.
        max_buffer_size: Elements held on the host for each device.
        prefetch_buffer_size: Elements held on each device.
    """

    @tf.autograph.experimental.do_not_convert
    def __init__(
        self,
        dataset: tf.data.Dataset,
        devices: Sequence[Any] | tf.distribute.Strategy,
        *,
        max_buffer_size: int = 1,
        prefetch_buffer_size: int = 1,
    ) -> None:
        check_dataset(dataset)
        prefetch = check_int("prefetch_buffer_size", prefetch_buffer_size, 0, 2**16)
        # A device that is further ahead than the host's buffers reach would wait for ever.
        buffer = max(check_int("max_buffer_size", max_buffer_size, 1, 2**16), prefetch)
        self._for_strategy = hasattr(devices, "extended")
        self._shards = _Shards(dataset, _device_names(devices), buffer, prefetch)

    @property
    def element_spec(self) -> Any:
        spec, count = self._shards.spec, len(self._shards.devices)
        return internals.per_replica_spec(spec, count) if self._for_strategy else (spec,) * count

    def initialize(self) -> None:
        """Starts the dataset again. Functions that were traced with this iterator keep working."""
        self._shards.initialize()

    def string_handle(self) -> tf.Tensor:
        """A string that stands for this iterator in this process, for as long as the iterator exists."""
        if tf.is_symbolic_tensor(self._shards.handle):
            raise RuntimeError(
                "An iterator made inside a `tf.function` ends with the call, so it has no handle to give."
            )
        self._shards.for_strategy = self._for_strategy
        _by_handle[self._shards.handle.numpy()] = self._shards
        return self._shards.handle

    @classmethod
    def from_string_handle(cls, handle: tf.Tensor | bytes) -> "MultiDeviceIterator":
        """An iterator that shares its position with the one that gave `handle`, and keeps that alive."""
        value = handle if isinstance(handle, bytes) else tf.get_static_value(handle)
        if not isinstance(value, bytes) or (shards := _by_handle.get(value)) is None:
            raise ValueError(
                "`handle` must be the `string_handle()` of a MultiDeviceIterator that still exists in this process. "
                "A handle does not keep its iterator alive, and cannot be a symbolic argument of a `tf.function`."
            )
        iterator = cls.__new__(cls)
        iterator._shards, iterator._for_strategy = shards, shards.for_strategy
        return iterator

    def __iter__(self) -> "MultiDeviceIterator":
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def get_next(self) -> Any:
        """The next step. Raises `tf.errors.OutOfRangeError` at the end."""
        return self._grouped(self._shards.read())

    @tf.autograph.experimental.do_not_convert
    def get_next_as_optional(self) -> tf.experimental.Optional:
        has_value, values = self._shards.read_optional()
        with tf.device(self._shards.places[0]):
            return tf.cond(
                has_value,
                lambda: tf.experimental.Optional.from_value(_tupled(self._grouped(values()))),
                lambda: tf.experimental.Optional.empty(self.element_spec),
            )

    def _grouped(self, elements: list[Any]) -> Any:
        return internals.per_replica(elements) if self._for_strategy else elements


def _tupled(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _device_names(devices: Any) -> list[str]:
    if internals.is_default_strategy(devices):
        return [(tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU"))[0].name]
    names = devices.extended.worker_devices if hasattr(devices, "extended") else devices
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise TypeError(f"`devices` must be a list of device names, or a strategy. Received: {devices!r}")
    known = [device.name for device in tf.config.list_logical_devices()]
    specs = [tf.DeviceSpec.from_string(name) for name in known]
    found = []
    for name in (getattr(name, "name", name) for name in names):
        spec = tf.DeviceSpec.from_string(name)
        if not any((spec.device_type, spec.device_index or 0) == (s.device_type, s.device_index) for s in specs):
            raise ValueError(f"There is no device {name!r}. The logical devices are {listing(known)}.")
        found.append(spec.replace(device_index=spec.device_index or 0).to_string())
    return found


class _Shards:
    """The resource and its readers. Only whole steps can be read, since reading one shard alone would hang."""

    def __init__(self, dataset: tf.data.Dataset, devices: list[str], buffer: int, prefetch: int) -> None:
        self.dataset, self.spec, self.devices = dataset, dataset.element_spec, devices
        self.for_strategy = False
        self._buffer, self._prefetch = buffer, prefetch
        self._signature = internals.output_signature(self.spec)
        self._lock = threading.Lock()
        self._can_be_empty = all(spec.shape.rank and spec.shape[0] is None for spec in self._specs())
        with tf.device(HOST):
            length = tf.get_static_value(dataset.cardinality()) or 0
        if length > 0 and length % len(devices) and not self._can_be_empty:
            raise ValueError(self._uneven_message())
        fits_device = _DEVICE_TYPES.issuperset(self._signature["output_types"])
        self.places = [device if fits_device else HOST for device in devices]
        with tf.device(HOST):
            self._resource = tf.raw_ops.AnonymousMultiDeviceIteratorV3(devices=devices, **self._signature)
            self.handle = tf.raw_ops.MultiDeviceIteratorToStringHandle(multi_device_iterator=self._resource)
        self._readers = []
        for place in self.places:
            with tf.device(place):
                self._readers.append(tf.raw_ops.AnonymousIteratorV3(**self._signature))
        self.initialize()

    def _specs(self) -> list[Any]:
        return [spec for spec in tf.nest.flatten(self.spec) if hasattr(spec, "shape")]

    def _uneven_message(self) -> str:
        return (
            f"The dataset's length is not a multiple of the {len(self.devices)} devices, and its elements cannot be "
            "empty. Batch it without `drop_remainder`, or `take` a multiple."
        )

    @tf.autograph.experimental.do_not_convert
    def initialize(self) -> None:
        with self._lock:
            with tf.device(HOST):
                incarnation = tf.raw_ops.MultiDeviceIteratorInit(
                    dataset=variant_of(self.dataset), multi_device_iterator=self._resource, max_buffer_size=self._buffer
                )
            self.shard_datasets = [self._shard_dataset(shard, incarnation) for shard in range(len(self.devices))]
            for place, dataset, reader in zip(self.places, self.shard_datasets, self._readers, strict=True):
                with tf.device(place):
                    tf.raw_ops.MakeIterator(dataset=variant_of(dataset), iterator=reader)

    def _shard_dataset(self, shard: int, incarnation: tf.Tensor) -> tf.data.Dataset:
        """A generator turns the shard's OutOfRange error into an ordinary end, which prefetching needs."""
        shapes = tuple(None if s.rank is None else tuple(s) for s in self._signature["output_shapes"])
        identity, next_element = _generator_functions(tuple(self._signature["output_types"]), shapes)
        with tf.device(HOST):
            arguments = [tf.constant(HOST), tf.constant(shard, tf.int64), incarnation, self._resource]
        with tf.device(self.places[shard]):
            variant = tf.raw_ops.GeneratorDataset(
                init_func_other_args=[self.handle],
                next_func_other_args=arguments,
                finalize_func_other_args=[],
                init_func=identity,
                next_func=next_element,
                finalize_func=identity,
                **self._signature,
            )
            dataset = internals.VariantDataset(variant, self.spec, keep=(identity, next_element))
            # Dropping a tuned reader can block for a minute, until the tuner's thread wakes.
            return stages.untuned(dataset.prefetch(self._prefetch) if self._prefetch else dataset)

    @tf.autograph.experimental.do_not_convert
    def read(self) -> list[Any]:
        if not tf.executing_eagerly():
            has_value, values = self.read_optional()
            # Without a value the first reader is at its end, so asking it raises OutOfRange.
            return tf.cond(has_value, values, lambda: [self._next(0)] * len(self.devices))
        results: list[Any] = []
        with self._lock:
            for shard in range(len(self.devices)):
                try:
                    results.append(self._next(shard))
                except tf.errors.OpError as error:
                    results.append(error)
        ended = [isinstance(result, tf.errors.OutOfRangeError) for result in results]
        for result, has_ended in zip(results, ended, strict=True):
            if isinstance(result, Exception) and (all(ended) or not has_ended):
                results.clear()
                try:
                    raise result
                finally:
                    del result  # The traceback would keep this frame, and so the threads, alive.
        return [
            self._empty_like(results[0], shard) if has_ended else results[shard]
            for shard, has_ended in enumerate(ended)
        ]

    @tf.autograph.experimental.do_not_convert
    def read_optional(self) -> tuple[tf.Tensor, Any]:
        """Whether there is a step, and a function that gives its elements."""
        optionals = []
        with self._lock:
            for place, reader in zip(self.places, self._readers, strict=True):
                with tf.device(place):
                    optionals.append(tf.raw_ops.IteratorGetNextAsOptional(iterator=reader, **self._signature))

        def value(shard: int) -> Any:
            with tf.device(self.places[shard]):
                tensors = tf.raw_ops.OptionalGetValue(optional=optionals[shard], **self._signature)
                return internals.from_tensor_list(self.spec, tensors)

        def has_value(shard: int) -> tf.Tensor:
            # Left to itself, TensorFlow would copy the whole element to the host to ask this.
            with tf.device(self.places[shard]):
                return tf.raw_ops.OptionalHasValue(optional=optionals[shard])

        def value_or_empty(shard: int, first: Any) -> Any:
            with tf.device(self.places[shard]):
                return tf.cond(has_value(shard), lambda: value(shard), lambda: self._empty_like(first, shard))

        def values() -> list[Any]:
            first = value(0)
            return [first, *(value_or_empty(shard, first) for shard in range(1, len(optionals)))]

        return has_value(0), values

    def _next(self, shard: int) -> Any:
        with tf.device(self.places[shard]):
            tensors = tf.raw_ops.IteratorGetNext(iterator=self._readers[shard], **self._signature)
            return internals.from_tensor_list(self.spec, tensors)

    def _empty_like(self, element: Any, shard: int) -> Any:
        if self._can_be_empty:
            with tf.device(self.places[shard]):
                return rows_of(element, 0, 0)
        with tf.device(HOST), require(False, self._uneven_message()):
            return tf.nest.map_structure(tf.identity, element, expand_composites=True)


@functools.lru_cache(maxsize=32)
def _generator_functions(types: tuple[tf.DType, ...], shapes: tuple[Any, ...]) -> tuple[Any, Any]:
    """They run on the device, and reach the iterator on the host through its string handle.

    They run there whole, with no placement, so each of their ops needs a GPU kernel. A string constant has none,
    which is why the host's name is an argument.
    """
    signature = {"output_types": list(types), "output_shapes": [tf.TensorShape(shape) for shape in shapes]}
    text, number = tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int64)

    @tf.function(input_signature=[text, number, number], autograph=False)
    def on_host(handle: tf.Tensor, shard: tf.Tensor, incarnation: tf.Tensor) -> list[tf.Tensor]:
        iterator = tf.raw_ops.MultiDeviceIteratorFromStringHandle(string_handle=handle, **signature)
        return tf.raw_ops.MultiDeviceIteratorGetNextFromShard(
            multi_device_iterator=iterator, shard_num=tf.cast(shard, tf.int32), incarnation_id=incarnation, **signature
        )

    def on_device(
        handle: tf.Tensor, host: tf.Tensor, shard: tf.Tensor, incarnation: tf.Tensor, _kept_alive: Any
    ) -> Any:
        arguments = [handle, shard, incarnation]
        return tf.raw_ops.RemoteCall(target=host, args=arguments, Tout=list(types), f=on_host.get_concrete_function())

    with tf.init_scope(), internals.tracing(own_code=True):
        identity, _ = internals.trace(lambda handle: handle, text)
        next_element, _ = internals.trace(on_device, (text, text, number, number, tf.TensorSpec([], tf.resource)))
    return identity, next_element
