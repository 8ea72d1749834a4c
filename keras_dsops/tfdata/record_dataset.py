"""`RecordDataset`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.catalog.choosing import whole_column
from keras_dsops.internals.fit import data_of_main_thread
from keras_dsops.loader.arguments import Selector, Selectors, names_in
from keras_dsops.loader.chunks import bulk_rows
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import Description, FilesDescription, MixDescription
from keras_dsops.loader.positions import Positions
from keras_dsops.loader.report import report
from keras_dsops.messages import check_int
from keras_dsops.ops import internals
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema
from keras_dsops.tables import TextTable
from keras_dsops.tfdata import preprocessing, workers
from keras_dsops.tfdata.derived import DerivedDataset
from keras_dsops.tfdata.iterator import BatchIterator
from keras_dsops.tfdata.passes import passes
from keras_dsops.tfdata.pipeline import Pipeline
from keras_dsops.tfdata.showing import parts_of, show_batch

_MOST_ROWS_SHOWN = 1000
_Layer = TypeVar("_Layer")


class RecordDataset(DerivedDataset):
    """The `tf.data.Dataset` that `parsed_tfrecords` and `mix` return. Each pass over it is the next epoch."""

    def __init__(self, pipeline: Any, cursor: Cursor, remake: Callable[[], Any] | None = None) -> None:
        """`pipeline` is a `Pipeline` or a `MixPipeline`. `remake` gives it anew once a position has switched sides."""
        self._cursor, self._positions = cursor, Positions(pipeline.description, cursor)
        self._build(pipeline)
        self.class_names = list(self._description.class_names or ()) or None
        if remake and self._description.sides:
            self._remake, self._outdated = remake, list[tf.data.Dataset]()
            self._add_follower(self)

    def _build(self, pipeline: Any) -> None:
        description, cursor = pipeline.description, self._cursor
        self._pipeline, self._positions.description = pipeline, description
        self._unpadded: RecordDataset | None = None
        needs_agreement = workers.is_sharded_by_keras() and description.batch_spec.shuffle and not cursor.is_seeded
        versions = [sides.version for sides in description.sides]

        def check() -> None:
            if versions != [sides.version for sides in description.sides]:
                raise ValueError(
                    "A saved position has changed the sides of the validation split since this dataset or iterator "
                    "was made from it. Call `set_position`, or make the `Resume`, first."
                )
            if needs_agreement:
                _refuse_unagreed_order(cursor)

        super().__init__(passes(cursor, pipeline.one_pass, description.plan.steps, check))

    def _rebuild(self) -> None:
        self._outdated += self._inputs()  # Whatever still reads them gets the error above, and not a dead reference.
        self._build(self._remake())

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

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        return BatchIterator(self, self._cursor, self._description.may_block)

    def _without_padding_rows(self) -> "RecordDataset":
        """The same passes, with the last batch cut back to its real rows."""
        if self._unpadded is None:
            description = dataclasses.replace(self._description, drops_padding_rows=True)
            self._unpadded = RecordDataset(self._pipeline.like(description), self._cursor)
        return self._unpadded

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

        The padding of a list does not count.

        >>> cities = dataset.adapt(keras.layers.StringLookup(), "city")

        Args:
            layer: Such as `Normalization`, `StringLookup`, `TextVectorization` or `FeatureSpace`.
            inputs: Features of the schema, as for `parsed_tfrecords`, in place of `x`.
        """
        if name := self._padded_list(inputs):
            preprocessing.adapt_on_real_values(layer, self._only({"values": name, "mask": f"{name}:mask"}))
        else:
            preprocessing.adapt(layer, self._only(inputs))
        return layer

    def _padded_list(self, inputs: Selector | None) -> str | None:
        """The name of the one feature that `inputs`, or else `x`, stands for, if that is a list with padding."""
        name = inputs or self._description.first.selectors.inputs
        for member in self._description.members:
            if not isinstance(name, str) or name != (inputs or member.selectors.inputs):
                return None
            feature = feature_of(name, member.schema.select(name)[name])
            if not feature.list_length or (feature.is_dense and not isinstance(feature.spec, Padded)):
                return None
        return str(name)

    def feature_space(self) -> keras.utils.FeatureSpace:
        """An adapted `FeatureSpace` that turns a table's `x` into one float vector. Pass it as `transform`.

        Strings (the 1,000 commonest) and integers with up to 32 values are one-hot; other numbers are normalised.
        """
        return preprocessing.feature_space(self._only(None))

    def _only(self, inputs: Selector | None) -> tf.data.Dataset:
        """Each record once, whatever `sample` and a mix's weights say, so that a vocabulary misses none."""
        each = [_inputs_in_bulk(member, inputs or member.selectors.inputs) for member in self._description.members]
        return functools.reduce(tf.data.Dataset.concatenate, each)

    def column(self, name: str) -> np.ndarray:
        """Any stored feature of the dataset's records, in file order, which is that of `predict` with `shuffle=False`.

        >>> table = pandas.DataFrame({"id": test.column("id"), "score": model.predict(test)[:, 0]})

        Each record is there once, whatever `sample` says. Text is `str`, and lists of varying length are an array of
        arrays. A `ClassLabel` gives class numbers. The first call for a feature reads the files.
        """
        if isinstance(self._description, MixDescription):
            raise ValueError("A mix has no file order. Call `column` on each of its datasets.")
        if not isinstance(name, str):
            raise TypeError(f"`name` must be that of one feature. Received: {name!r}")
        self._require_index("`column`")
        files = self._description.first
        label = next((each for each in files.features if isinstance(each.spec, ClassLabel) and each.name == name), None)
        return whole_column(files.catalog, name, files.reader.shards, label)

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


def _inputs_in_bulk(files: FilesDescription, inputs: Selector) -> RecordDataset:
    once = dataclasses.replace(files, sample=None).with_arguments(training=False)
    only = once.reading(Selectors(inputs), files.schema.select(names_in(inputs, "inputs")))
    in_bulk = only.rebatched(batch_size=bulk_rows(files.row_bytes), remainder="keep", shuffle=False)
    return RecordDataset(Pipeline(in_bulk, feeds_model=False), Cursor(0, True))


def _refuse_unagreed_order(cursor: Cursor) -> None:
    """After a call such as `zip` or `unbatch`, a dataset does not hear that Keras is taking it in."""
    read_by_keras = () if cursor.is_agreed else internals.upstream(data_of_main_thread())
    if any(isinstance(each, RecordDataset) and each._cursor is cursor for each in read_by_keras):
        raise ValueError(
            "Each process shuffles by a seed of its own, so records would be lost. Give `parsed_tfrecords` a `seed`, "
            "or pass `keras_dsops.distribute(dataset, distribution)`."
        )
