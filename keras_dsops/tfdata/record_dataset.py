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
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.positions import Positions
from keras_dsops.loader.selectors import Selector, Selectors, names_in
from keras_dsops.messages import check_int
from keras_dsops.ops import internals
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema
from keras_dsops.tables import TextTable
from keras_dsops.tfdata import preprocessing, workers
from keras_dsops.tfdata.chunking import bulk_rows
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.derived import DerivedDataset
from keras_dsops.tfdata.graph import passes
from keras_dsops.tfdata.iterator import BatchIterator
from keras_dsops.tfdata.recipe import Recipe
from keras_dsops.tfdata.showing import parts_of, show_batch
from keras_dsops.tfdata.traits import Traits

_MOST_ROWS_SHOWN = 1000
_Layer = TypeVar("_Layer")


class RecordDataset(DerivedDataset):
    """The `tf.data.Dataset` that `parsed_tfrecords` and `mix` return. Each pass over it is the next epoch."""

    def __init__(self, recipe: Recipe, cursor: Cursor, remake: Callable[[], Recipe] | None = None) -> None:
        """`remake` gives the recipe again, once a position has switched the sides of a split."""
        self._cursor, self._positions = cursor, Positions(recipe, cursor)
        self._build(recipe)
        self.class_names = list(self._traits.class_names or ()) or None
        if remake and recipe.sides:
            self._remake, self._outdated = remake, list[tf.data.Dataset]()
            self._add_follower(self)

    def _build(self, recipe: Recipe) -> None:
        self._recipe, cursor = recipe, self._cursor
        self._unpadded: RecordDataset | None = None
        self._indexed_twin: RecordDataset | None = None
        needs_agreement = workers.is_sharded_by_keras() and recipe.plan.batch_spec.shuffle and not cursor.is_seeded
        versions = [sides.version for sides in recipe.sides]

        def check(cursor: Cursor) -> None:
            if versions != [sides.version for sides in recipe.sides]:
                raise ValueError(
                    "A saved position has changed the sides of the validation split since this dataset or iterator "
                    "was made from it. Call `set_position`, or make the `Resume`, first."
                )
            if needs_agreement:
                _refuse_unagreed_order(cursor)

        super().__init__(passes(cursor, recipe.one_pass, recipe.plan.steps, check))
        self._traits = Traits.of(recipe)  # Tracing has shown whether `transform` is random.

    def _rebuild(self) -> None:
        self._outdated += self._inputs()  # Whatever still reads them gets the error above, and not a dead reference.
        self._build(self._remake())
        self._positions.follow(self._recipe)

    @property
    def schema(self) -> Schema:
        """The features that are parsed."""
        return self._recipe.parser.schema

    @property
    def num_records(self) -> int | None:
        """The records in an epoch, with any that `remainder="drop"` leaves out; `None` if it is unknown."""
        return self._traits.num_records

    def __iter__(self) -> Any:
        return (
            BatchIterator(self, self._cursor, may_block=self._traits.may_block)
            if tf.executing_eagerly()
            else super().__iter__()
        )

    def _without_padding_rows(self) -> "RecordDataset":
        """The same passes, with the last batch cut back to its real rows."""
        if self._unpadded is None:
            self._unpadded = RecordDataset(dataclasses.replace(self._recipe, drops_padding_rows=True), self._cursor)
        return self._unpadded

    def __len__(self) -> int:
        if self._traits.steps is None:
            raise TypeError("The length is unknown, because the files are streamed. Pass `index=True` to count them.")
        return self._traits.steps

    def get_position(self, steps: int | None = None) -> dict[str, Any]:
        """Where a custom loop is in the data, as a small JSON value: just after the last batch it took.

        Args:
            steps: The batches taken from the current pass. Needed if they were not taken from this dataset
                itself, but through `distribute`, `map` or `prefetch`, or inside a `tf.function`.
        """
        return self._positions.current(steps)

    def set_position(self, value: dict[str, Any]) -> None:
        """Makes the next pass start at a value from `get_position`. Other data or arguments are an error."""
        self._positions.seek(value)

    def keras_inputs(self) -> Any:
        """`keras.Input`s in the structure of `x`, after `transform`, for a Functional model."""
        spec = self.element_spec
        return preprocessing.keras_inputs(spec if self._recipe.selectors.label is None else spec[0])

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
        name = inputs or self._recipe.selectors.inputs
        for recipe in self._recipe.ingredients:
            if not isinstance(name, str) or name != (inputs or recipe.selectors.inputs):
                return None
            feature = feature_of(name, recipe.parser.schema.select(name)[name])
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
        each = [RecordDataset(_inputs_in_bulk(recipe, inputs), Cursor(0, True)) for recipe in self._recipe.ingredients]
        return functools.reduce(tf.data.Dataset.concatenate, each)

    def column(self, name: str) -> np.ndarray:
        """Any stored feature of the dataset's records, in file order, which is that of `predict` with `shuffle=False`.

        >>> table = pandas.DataFrame({"id": test.column("id"), "score": model.predict(test)[:, 0]})

        Each record is there once, whatever `sample` says. Text is `str`, and lists of varying length are an array of
        arrays. A `ClassLabel` gives class numbers. The first call for a feature reads the files, and builds their
        index if they have none.
        """
        if self._traits.is_mixed:
            raise ValueError("A mix has no file order. Call `column` on each of its datasets.")
        if not isinstance(name, str):
            raise TypeError(f"`name` must be that of one feature. Received: {name!r}")
        recipe = self._indexed("`column`")._recipe
        labels = (each for each in self._recipe.parser.features if isinstance(each.spec, ClassLabel))
        label = next((each for each in labels if each.name == name), None)
        return whole_column(recipe.catalog, name, recipe.source.shards, label)

    def _indexed(self, user: str) -> "RecordDataset":
        """Itself, or if its files are streamed, the same call's result once they have an index."""
        if self._traits.can_seek:
            return self
        if self._recipe.twin is None:
            raise ValueError(f"{user} needs an index of the files. Build the dataset without `index=False`.")
        self._indexed_twin = self._indexed_twin or RecordDataset(self._recipe.twin(), Cursor(0, True))
        return self._indexed_twin

    def show(self, rows: int = 12, *, path: storage.Path | None = None) -> None:
        """Shows the first batch as the model gets it, after `augment` and `transform`. This uses up no epoch.

        Images are drawn with their labels, masks and boxes, which needs the `show` extra. Other data is a table.

        Args:
            rows: The most rows of the batch to show.
            path: A file to save the picture in, such as `"batch.png"`. `None` shows it in a window or a notebook.
        """
        rows, recipe = check_int("rows", rows, 1, _MOST_ROWS_SHOWN), self._recipe
        element = next(iter(RecordDataset(recipe, Cursor(self._cursor.seed, True))))
        transforms = [each for each in (recipe.transform, recipe.augment and recipe.augment.first) if each]
        changed = {role for each in transforms for role in (0, 1) if (each.function, each.label_function)[role]}
        show_batch(parts_of(element, recipe.selectors, self.schema, changed, self.class_names), rows, path)

    def describe(self) -> str:
        """What is read and how, for people. The wording may change."""
        return "\n".join([*(f"{name}: {text}" for name, text in self._description()), "", str(self.schema)])

    def _repr_html_(self) -> str:
        rows = [(name, line.strip()) for name, text in self._description() for line in text.split("\n")]
        return TextTable((), rows)._repr_html_() + self.schema._repr_html_()

    def _description(self) -> list[tuple[str, str]]:
        recipe, batching = self._recipe, self._traits.batch_spec
        lines = {
            **recipe.describe(),
            "records": "unknown" if self.num_records is None else f"{self.num_records:,}, in {len(self):,} batches",
            "batch_size": f"{batching.batch_size}, remainder={batching.remainder!r}",
            "order": f"shuffled each epoch, seed {self._cursor.seed}" if batching.shuffle else "as in the files",
        }
        return [*lines.items(), *(("skipped", str(fault)) for fault in recipe.skipped)]


def _inputs_in_bulk(recipe: Recipe, inputs: Selector | None) -> Recipe:
    inputs = inputs or recipe.selectors.inputs
    return dataclasses.replace(
        recipe,
        source=recipe.source.direct(),
        sample=None,
        parser=Parser(recipe.parser.schema.select(names_in(inputs, "inputs")), never_empty=recipe.parser.never_empty),
        selectors=Selectors(inputs),
        augment=None,
        transform=None,
        feeds_model=False,
    ).rebatched(batch_size=bulk_rows(recipe.row_bytes), remainder="keep", shuffle=False)


def _refuse_unagreed_order(cursor: Cursor) -> None:
    """After a call such as `zip` or `unbatch`, a dataset does not hear that Keras is taking it in."""
    read_by_keras = () if cursor.is_agreed else internals.upstream(data_of_main_thread())
    if any(isinstance(each, RecordDataset) and each._cursor is cursor for each in read_by_keras):
        raise ValueError(
            "Each process shuffles by a seed of its own, so records would be lost. Give `parsed_tfrecords` a `seed`, "
            "or pass `keras_dsops.distribute(dataset, distribution)`."
        )
