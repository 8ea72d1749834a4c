"""What would make a resumed run differ from an uninterrupted one, each with its fix."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.internals.callbacks import EpochLoop
from keras_dsops.messages import warn
from keras_dsops.ops import internals
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.transform import has_state
from keras_dsops.training.order import ValidationOrder, record_datasets_in
from keras_dsops.training.replicas import SharedDataset

_MAKE_IT_STATELESS = (
    "Move random steps into `augment`, where they must draw from its seed, or into the model, as layers. If it only "
    "calls Python that has no state, say so with `tf.numpy_function(..., stateful=False)`."
)
_RACE = (
    "training and validation read one repeated dataset, and prefetching decides which gets which epoch. "
    "Call `parsed_tfrecords` a second time for `validation_data`."
)


def warn_of_caveats(loop: EpochLoop, validation: ValidationOrder) -> None:
    caveats = [
        *_of_functions("training", loop.dataset),
        *_of_functions("validation", loop.validation_data),
        *([_RACE] if validation.races_with_training else []),
        *_of_partial_validation(loop.validation_data, loop.validation_steps),
        *(caveat for callback in loop.callbacks for caveat in _of_callback(callback)),
    ]
    for caveat in caveats:
        warn(f"`Resume` cannot be exact: {caveat}")


def _of_functions(role: str, given: Any) -> Iterator[str]:
    if any(member.has_state for dataset in record_datasets_in(given) for member in dataset._pipeline.members):
        yield f"the {role} data has a `transform` or `augment` with state that is not saved. {_MAKE_IT_STATELESS}"
    maps = [stage for stage in _users_stages(given) if internals.stage_name(stage) in ("map", "parallelmap")]
    if any(has_state(function) for stage in maps for function in internals.functions_of(stage)):
        yield f"the {role} data has a random or stateful `map`, whose state is not saved. {_MAKE_IT_STATELESS}"


def _users_stages(given: Any) -> list[tf.data.Dataset]:
    """The datasets that `given` is made from, last first, without the insides of a `RecordDataset`."""
    if isinstance(given, SharedDataset):
        # The stages after `distribute` are the last ones of what it cuts up.
        later = itertools.islice(internals.upstream(given.sized), len(given.calls))
        return [*later, *_users_stages(given.origin)]
    inside = {id(stage) for each in record_datasets_in(given) for stage in list(internals.upstream(each))[1:]}
    return [stage for stage in internals.upstream(given) if id(stage) not in inside]


def _of_partial_validation(given: Any, steps: int | None) -> Iterator[str]:
    read_in_part = _read_in_part(given, steps)
    if any(map(internals.shuffles_anew, read_in_part)):
        yield (
            "validation reads part of a dataset that `tf.data` shuffles, and a rerun would get other parts. Leave "
            "`shuffle` out, give it a `seed` and `reshuffle_each_iteration=False`, or validate on all of it."
        )
    if steps and _moves_on(given):
        yield (
            "validation reads part of a generator or `PyDataset`, whose state is not saved. Validate on arrays, or "
            "on a dataset from `parsed_tfrecords`."
        )
    for dataset in read_in_part:
        if isinstance(dataset, RecordDataset) and (cause := dataset._description.cause_of_unfixed_order):
            yield f"validation reads part of a dataset with {cause}, which has no fixed order. Do without that."


def _read_in_part(given: Any, steps: int | None) -> list[tf.data.Dataset]:
    """The datasets before a `take` or `skip`, or all of them if `validation_steps` stops short of the end."""
    datasets = _users_stages(given)
    if datasets and steps is not None and not 0 <= int(given.cardinality()) <= steps:
        return datasets
    return list(itertools.dropwhile(lambda stage: internals.stage_name(stage) not in ("take", "skip"), datasets))


def _moves_on(given: Any) -> bool:
    """Whether it is Python input that need not start with the same batches each time."""
    if isinstance(given, keras.utils.PyDataset):
        hooks = ("on_epoch_begin", "on_epoch_end")
        return any(getattr(type(given), hook) is not getattr(keras.utils.PyDataset, hook) for hook in hooks)
    return isinstance(given, Iterator)


def _of_callback(callback: keras.callbacks.Callback) -> Iterator[str]:
    if isinstance(callback, keras.callbacks.CSVLogger) and not callback.append:
        yield f"a rerun would erase the earlier epochs from {callback.filename!r}. Give `CSVLogger` `append=True`."
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        yield "`BackupAndRestore` restores weights and an epoch of its own. Remove it: `Resume` does its job."
    if isinstance(callback, keras.callbacks.OrbaxCheckpoint):
        yield "the best value and step count of `OrbaxCheckpoint` are not saved. Use `ModelCheckpoint` in its place."
    if isinstance(callback, keras.callbacks.TensorBoard) and callback.update_freq != "epoch":
        yield 'a rerun would number the steps of `TensorBoard` from 0 again. Give it `update_freq="epoch"`.'
