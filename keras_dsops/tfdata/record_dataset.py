"""`RecordDataset`."""

import dataclasses
import functools
import weakref
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.catalog.choosing import whole_column
from keras_dsops.loader.arguments import Selector, Selectors, names_in
from keras_dsops.loader.chunks import bulk_rows
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import Description, FilesDescription, MixDescription
from keras_dsops.loader.positions import Positions
from keras_dsops.loader.report import report
from keras_dsops.messages import check_int
from keras_dsops.ops import internals
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.schema import Schema, features_of
from keras_dsops.tables import TextTable
from keras_dsops.tfdata import preprocessing, workers
from keras_dsops.tfdata.derived import DerivedDataset
from keras_dsops.tfdata.elements import select
from keras_dsops.tfdata.passes import passes
from keras_dsops.tfdata.pipeline import Pipeline
from keras_dsops.tfdata.placement import on_host
from keras_dsops.tfdata.showing import parts_of, show_batch
from keras_dsops.tfdata.views import Reader, View, change_error, refuse_hidden_reading, view_for

_MOST_ROWS_SHOWN = 1000
_Layer = TypeVar("_Layer")


class RecordDataset(DerivedDataset):
    """The `tf.data.Dataset` that `parsed_tfrecords` and `mix` return. Each pass over it is the next epoch."""

    def __init__(self, pipeline: Any, cursor: Cursor, follows_sides: bool = False) -> None:
        """`pipeline` is a `Pipeline` or a `MixPipeline`. If it `follows_sides`, a position can have it built anew."""
        self._cursor, self._positions = cursor, Positions(pipeline.description, cursor)
        self._build(pipeline)
        self.class_names = list(self._description.class_names or ()) or None
        if follows_sides:
            self._outdated = list[tf.data.Dataset]()
            self._add_follower(self)

    def _build(self, pipeline: Any) -> None:
        description, cursor, is_sharded = pipeline.description, self._cursor, workers.is_sharded_by_keras()
        self._pipeline, self._positions.description = pipeline, description
        versions, reference = [sides.version for sides in description.sides], weakref.ref(self)

        def is_within(given: Any) -> bool:
            return any(each is reference() for each in internals.upstream(getattr(given, "origin", given)))

        def check() -> None:
            if versions != [sides.version for sides in description.sides]:
                raise ValueError(
                    "A saved position has changed the sides of the validation split since this dataset or iterator "
                    "was made from it. Call `set_position`, or make the `Resume`, first."
                )
            refuse_hidden_reading(pipeline, cursor, is_sharded, is_within)

        with on_host():
            super().__init__(passes(cursor, pipeline.one_pass, description.plan.steps, check))

    def _rebuild(self) -> None:
        self._outdated += self._inputs()  # Whatever still reads them gets the error above, and not a dead reference.
        self._build(self._pipeline.like(self._description.for_purpose(None)))

    def _view_for(self, reader: Reader) -> View:
        return view_for(reader, self._pipeline, self._cursor)

    def _for(self, reader: Reader) -> "RecordDataset":
        if (view := self._view_for(reader)) == View():
            return self
        if view not in self._views:
            description = self._description.for_purpose(view.purpose) if view.purpose else self._description
            description = description.finishing(view.drops_padding_rows, view.checks_labels)
            has_own_cursor = view.has_own_cursor or _order_of(description) != _order_of(self._description)
            cursor = Cursor(self._cursor.seed, self._cursor.is_seeded) if has_own_cursor else self._cursor
            self._views[view] = RecordDataset(self._pipeline.like(description), cursor)
        if reader.purpose == "fit" and self._cursor.restored and self._views[view]._cursor is not self._cursor:
            raise change_error(self._pipeline.change_for("fit"), "fit", "the position that was set is one among those")
        return self._views[view]

    @property
    def _description(self) -> Description:
        return self._positions.description

    @property
    def schema(self) -> Schema:
        """The features that are parsed."""
        return self._description.first.schema

    @property
    def num_records(self) -> int | None:
        """The records in an epoch, with any that `remainder="drop"` leaves out; `None` if it is unknown."""
        return self._description.num_records

    def __len__(self) -> int:
        if (steps := self._description.plan.steps) is None:
            raise TypeError("The length is unknown, because the files are streamed. Leave out `index=False`.")
        return steps

    def get_position(self, steps: int | None = None) -> dict[str, Any]:
        """Where a custom loop is in the data, as a small JSON value: just after the last batch it took.

        Args:
            steps: The batches taken from the current pass. Needed if they were not taken from this dataset
                itself, but through `distribute`, `map` or `prefetch`, or inside a `tf.function`.
        """
        return self._positions.current(steps)

    def set_position(self, value: dict[str, Any]) -> None:
        """Makes the next pass start at a value from `get_position`. Other data or arguments are an error."""
        self._positions.restore(value)

    def keras_inputs(self) -> Any:
        """`keras.Input`s in the structure of `x`, after `transform`, for a Functional model."""
        spec = self.element_spec
        return preprocessing.keras_inputs(spec if self._description.first.selectors.label is None else spec[0])

    def adapt(self, layer: _Layer, inputs: Selector | None = None) -> _Layer:
        """Adapts a preprocessing layer on `x` as it is before `transform`, and returns it. This uses up no epoch.

        The padding of a list does not count, nor does what was filled in for a missing value.

        >>> cities = dataset.adapt(keras.layers.StringLookup(), "city")

        Args:
            layer: Such as `Normalization`, `StringLookup`, `TextVectorization` or `FeatureSpace`.
            inputs: Features of the schema, as for `parsed_tfrecords`, in place of `x`.
        """
        with on_host():
            preprocessing.adapt(layer, self._real_values(inputs))
        return layer

    def feature_space(self) -> keras.utils.FeatureSpace:
        """An adapted `FeatureSpace` that turns a table's `x` into one float vector. Pass it as `transform`.

        Strings (the 1,000 commonest) and integers with up to 32 values are one-hot; other numbers are normalised.
        """
        with on_host():
            return preprocessing.feature_space(self._real_values(None))

    def _real_values(self, inputs: Selector | None) -> tf.data.Dataset:
        """Each record once, whatever `sample` and a mix's weights say, so that a vocabulary misses none."""
        each = [_inputs_in_bulk(member, inputs or member.selectors.inputs) for member in self._description.members]
        return functools.reduce(tf.data.Dataset.concatenate, each)

    def column(self, name: str) -> np.ndarray:
        """Any stored feature of the dataset's records, in file order, which is that of `predict` with `shuffle=False`.

        >>> table = pandas.DataFrame({"id": test.column("id"), "score": model.predict(test)[:, 0]})

        Each record is there once, whatever `sample` says. Text is `str`, and lists of varying length are an array of
        arrays. A `ClassLabel` gives class numbers. A missing number with no default is NaN, or if it is an integer,
        masked. The first call for a feature reads the files.
        """
        if isinstance(self._description, MixDescription):
            raise ValueError("A mix has no file order. Call `column` on each of its datasets.")
        if not isinstance(name, str):
            raise TypeError(f"`name` must be that of one feature. Received: {name!r}")
        self._require_index("`column`")
        files = self._description.first
        label = next((each for each in files.features if isinstance(each.spec, ClassLabel) and each.name == name), None)
        return whole_column(files.catalog, files.gaps, name, files.reader.shards, label)

    def _require_index(self, user: str) -> None:
        if self._description.first.arguments.index is False:
            raise ValueError(f"{user} needs an index of the files. Build the dataset without `index=False`.")

    def show(self, rows: int = 12, *, path: storage.Path | None = None) -> None:
        """Shows the first batch as the model gets it, after `augment` and `transform`. This uses up no epoch.

        Images are drawn with their labels, masks and boxes, which needs the `show` extra. Other data is a table.

        Args:
            rows: The most rows of the batch to show.
            path: A file to save the picture in, such as `"batch.png"`. `None` shows it in a window or a notebook.
        """
        rows, files = check_int("rows", rows, 1, _MOST_ROWS_SHOWN), self._description.first
        element = next(iter(RecordDataset(self._pipeline, Cursor(self._cursor.seed, True))))
        transforms = (files.arguments.transform, files.arguments.label_transform)
        changed = {role for role, function in enumerate(transforms) if function is not None}
        show_batch(parts_of(element, files.selectors, self.schema, changed, self.class_names), rows, path)

    def describe(self) -> str:
        """What is read and how, for people. The wording may change."""
        return "\n".join([*(f"{name}: {text}" for name, text in self._report()), "", str(self.schema)])

    def _repr_html_(self) -> str:
        rows = [(name, line.strip()) for name, text in self._report() for line in text.split("\n")]
        return TextTable((), rows)._repr_html_() + self.schema._repr_html_()

    def _report(self) -> list[tuple[str, str]]:
        return report(self._description, self._cursor.seed, [member.report() for member in self._pipeline.members])


def check_record_dataset(dataset: object) -> RecordDataset:
    if not isinstance(dataset, RecordDataset):
        raise TypeError(f"`dataset` must be what `parsed_tfrecords` returned. Received: {type(dataset).__name__}")
    return dataset


def one_at_a_time(dataset: RecordDataset, selectors: Selectors, schema: Schema) -> RecordDataset:
    """The dataset's next epochs in batches of one record, which need no padding, with other selectors and specs."""
    singles = dataset._description.first.reading(selectors, schema).rebatched(batch_size=1, remainder="keep")
    return RecordDataset(Pipeline(singles, feeds_model=False), dataset._cursor)


def _inputs_in_bulk(files: FilesDescription, inputs: Selector) -> tf.data.Dataset:
    """Pairs of those, and in the same structure and shapes, whether each value is real."""
    names = names_in(inputs, "inputs")
    features = {each.name: each for each in features_of(files.schema.select(names))}
    marks = {name: mark for name in names if (mark := preprocessing.name_of_marks(features[name]))}
    selectors = Selectors({name: name for name in [*names, *marks.values()]})
    once = dataclasses.replace(files, sample=None).with_arguments(training=False)
    only = once.reading(selectors, files.schema.select(names_in(selectors.inputs, "inputs")))
    in_bulk = only.rebatched(batch_size=bulk_rows(files.row_bytes), remainder="keep", shuffle=False)

    def with_marks(batch: dict[str, Any]) -> Any:
        real = {name: preprocessing.real_in(batch[name], batch.get(marks.get(name, ""))) for name in names}
        return select(inputs, batch), select(inputs, real)

    return RecordDataset(Pipeline(in_bulk, feeds_model=False), Cursor(0, True)).map(with_marks)


def _order_of(description: Description) -> Any:
    return [(member.batch_spec, member.sample is None) for member in description.members]
