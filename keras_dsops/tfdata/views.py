"""The form of a dataset that `fit`, `evaluate` or `predict` gets, where that is not what a plain loop gets."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_dsops.internals.fit import keras_calls
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import Description, MixDescription


class Reader(NamedTuple):
    """Who reads.

    Attributes:
        purpose: `"fit"`, `"evaluate"` or `"predict"`.
        needs_labels: Whether a record with no label is an error.
        busy_cursors: Those of the data that a running `fit` trains on.
    """

    purpose: str
    needs_labels: bool = False
    busy_cursors: tuple[Cursor, ...] = ()


class View(NamedTuple):
    """How a reader's dataset differs. With all of these defaults, it does not.

    Attributes:
        purpose: That of the reader, if `shuffle=None` or `training=None` means something else for it.
        has_own_cursor: Whether it leaves the place of training alone.
    """

    purpose: str | None = None
    drops_padding_rows: bool = False
    checks_labels: bool = False
    has_own_cursor: bool = False


def view_for(reader: Reader, pipeline: Any, cursor: Cursor) -> View:
    description, is_fit = pipeline.description, reader.purpose == "fit"
    if reader.purpose == "predict":
        _refuse_unmatched_rows(description)
    purpose = reader.purpose if pipeline.change_for(reader.purpose) else None
    return View(
        purpose,
        not is_fit and description.is_padded and bool(purpose or description.short_rows != 0),
        reader.needs_labels and any(member.labels_that_may_lack for member in description.members),
        not is_fit and bool(purpose or cursor.restored or cursor in reader.busy_cursors),
    )


def _refuse_unmatched_rows(description: Description) -> None:
    if isinstance(description, MixDescription):
        raise ValueError(
            "A mix is shuffled, and has other records on every pass. Call `predict` on each of its datasets."
        )
    if description.batch_spec.shuffle and description.first.arguments.shuffle is None:
        raise ValueError(
            "This dataset is shuffled, so the rows of `predict` would match neither the files nor any loop over it. "
            "Build it with `shuffle=False`."
        )


def change_error(argument: str, purpose: str, obstacle: str) -> ValueError:
    fix = "`Tuning(deterministic=True)`" if argument == "tuning" else f"`{argument}={purpose == 'fit'}`"
    return ValueError(
        f"`{purpose}` needs other batches than a plain loop gets, but {obstacle}. Build the dataset with {fix}."
    )


def refuse_hidden_reading(pipeline: Any, cursor: Cursor, is_sharded: bool, is_within: Callable[[Any], bool]) -> None:
    """For a dataset that Keras has not taken in itself, as after `tf.data.Dataset.zip`, if that changes a result.

    A pass begins in one of TensorFlow's threads, so this looks at the calls of all threads.
    """
    for frame in sys._current_frames().values():
        for call in keras_calls(frame):
            if (error := _error_if_hidden(call.method, pipeline, cursor, is_sharded)) and is_within(call.dataset):
                raise error


def _error_if_hidden(purpose: str, pipeline: Any, cursor: Cursor, is_sharded: bool) -> ValueError | None:
    obstacle = "a function such as `tf.data.Dataset.zip` hides this dataset from it"
    if pipeline.description.batch_spec.shuffle and not (cursor.is_seeded or cursor.is_agreed) and is_sharded:
        return ValueError(
            "Each process shuffles by a seed of its own, so records would be lost. Give `parsed_tfrecords` a `seed`, "
            "or pass `keras_dsops.distribute(dataset, distribution)`."
        )
    try:
        view = view_for(Reader(purpose), pipeline, cursor)
    except ValueError as error:
        return error
    if view.purpose:
        return change_error(pipeline.change_for(purpose), purpose, obstacle)
    if view.drops_padding_rows:
        return ValueError(f'`{purpose}` would count the rows that `remainder="pad"` adds, as {obstacle}. Use "keep".')
    return None
