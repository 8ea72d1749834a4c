"""`RecordDataset`."""

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from rich.filesize import decimal

from keras_dsops import internals
from keras_dsops.catalog.sources import describe_files
from keras_dsops.messages import listing
from keras_dsops.ops import stages
from keras_dsops.ops.common import variant_of
from keras_dsops.ops.python_calls import FunctionOwner, call_python
from keras_dsops.pipeline import position, preprocessing
from keras_dsops.pipeline.cursor import Cursor
from keras_dsops.pipeline.derived import DerivedDataset
from keras_dsops.pipeline.graph import one_pass
from keras_dsops.pipeline.iterator import BatchIterator
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.recipe import Recipe
from keras_dsops.pipeline.roles import Roles, Selector, names_in
from keras_dsops.schema.schema import Schema

_Layer = TypeVar("_Layer")


def passes(
    cursor: Cursor, build: Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset], steps: int | None
) -> tf.data.Dataset:
    """A dataset that is `build(key, start)` for the cursor's next epoch, each time it is read."""

    owner = FunctionOwner()
    weak_owner = weakref.proxy(owner)

    def begin_pass() -> tuple[np.ndarray, np.int64]:
        key, start = cursor.begin_pass()
        # The pass's stages hold its key, so their threads keep the functions even if the dataset goes first.
        return weak_owner.kept_alive_by(int(key)), start

    def begin(_: tf.Tensor) -> tf.data.Dataset:
        key, start = call_python(begin_pass, [], [tf.int64, tf.int64])
        return build(tf.reshape(key, []), tf.reshape(start, []))

    with internals.tracing(own_code=True), owner.collecting():
        dataset = stages.flat_map(
            tf.data.Dataset.range(1, name="for_several_workers_use_keras_dsops_distribute"), begin
        )
        dataset = dataset if steps is None else stages.with_length(dataset, steps)
    dataset = internals.VariantDataset(variant_of(dataset), dataset.element_spec, [dataset], keep=owner)
    options = tf.data.Options()
    # There are no files for TensorFlow to find, so among several workers it fails rather than lose records.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.FILE
    return stages.untuned(dataset).with_options(options)


class RecordDataset(DerivedDataset):
    """The `tf.data.Dataset` that `parsed_tfrecords` returns. Each pass over it is the next epoch."""

    class_names: list[str] | None = None

    def __init__(self, recipe: Recipe, cursor: Cursor) -> None:
        self._recipe, self._cursor = recipe, cursor
        self._unpadded: RecordDataset | None = None
        super().__init__(passes(cursor, lambda key, start: one_pass(recipe, key, start), recipe.steps))

    @property
    def schema(self) -> Schema:
        """The features that are parsed."""
        return self._recipe.parser.schema

    @property
    def num_records(self) -> int | None:
        """The number of records, with any that `remainder="drop"` leaves out; `None` if it is unknown."""
        return self._recipe.num_records

    def __iter__(self) -> Any:
        return (
            BatchIterator(self, self._cursor, may_block=self._recipe.service is not None)
            if tf.executing_eagerly()
            else super().__iter__()
        )

    def _without_fillers(self) -> "RecordDataset":
        """The same passes, with the last batch cut back to its real rows."""
        if self._unpadded is None:
            self._unpadded = RecordDataset(dataclasses.replace(self._recipe, drops_fillers=True), self._cursor)
        return self._unpadded

    def __len__(self) -> int:
        if self._recipe.steps is None:
            raise TypeError("The length is unknown, because the files are streamed. Pass `index=True` to count them.")
        return self._recipe.steps

    def get_position(self, steps: int | None = None) -> dict[str, Any]:
        """Where a custom loop is in the data, as a small JSON value: just after the last batch it took.

        Args:
            steps: The batches taken from the current pass. Needed if they were not taken from this dataset
                itself, but through `distribute`, `map` or `prefetch`, or inside a `tf.function`.
        """
        return position.current_position(self._recipe, self._cursor, steps)

    def set_position(self, value: dict[str, Any]) -> None:
        """Makes the next pass start at a value from `get_position`. Other data or arguments are an error."""
        self._cursor.seek(*position.check_position(self._recipe, self._cursor, value))

    def keras_inputs(self) -> Any:
        """`keras.Input`s in the structure of `x`, after `transform`, for a Functional model."""
        spec = self.element_spec
        return preprocessing.keras_inputs(spec if self._recipe.roles.label is None else spec[0])

    def adapt(self, layer: _Layer, inputs: Selector | None = None) -> _Layer:
        """Adapts a preprocessing layer on `x` as it is before `transform`, and returns it. This uses up no epoch.

        >>> cities = dataset.adapt(keras.layers.StringLookup(), "city")

        Args:
            layer: Such as `Normalization`, `StringLookup`, `TextVectorization` or `FeatureSpace`.
            inputs: Features of the schema, as for `parsed_tfrecords`, in place of `x`.
        """
        preprocessing.adapt(layer, self._only(inputs))
        return layer

    def feature_space(self) -> keras.utils.FeatureSpace:
        """An adapted `FeatureSpace` that turns a table's `x` into one float vector. Pass it as `transform`.

        Strings (the 1,000 commonest) and integers with up to 32 values are one-hot; other numbers are normalised.
        """
        return preprocessing.feature_space(self._only(None))

    def _only(self, inputs: Selector | None) -> tf.data.Dataset:
        recipe = self._recipe
        inputs = inputs or recipe.roles.inputs
        parser = Parser(self.schema.select(names_in(inputs, "inputs")))
        only = dataclasses.replace(
            recipe,
            parser=parser,
            roles=Roles(inputs),
            batch_size=recipe.bulk_rows,
            remainder="keep",
            shuffle=False,
            transform=None,
            service=None,
            cache=None,
            feeds_model=False,
        )
        return RecordDataset(only, Cursor(0, True))

    def describe(self) -> str:
        """What is read and how, for people. The wording may change."""
        recipe = self._recipe
        files = f"{describe_files(recipe.sources)} ({decimal(sum(source.size for source in recipe.sources))})"
        if isinstance(recipe.reader, Layout):
            kinds = collections.Counter(index.compression or "plain" for index in recipe.reader.indexes)
            files += "; indexed; " + ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        else:
            files += "; streamed"
        count = "unknown" if recipe.num_records is None else f"{recipe.num_records:,}, in {len(self):,} batches"
        lines = {
            "files": files,
            **({"service": recipe.service.address} if recipe.service else {}),
            **({"cache": decimal(sum(array.nbytes for array in recipe.cache.arrays.values()))} if recipe.cache else {}),
            "records": count,
            "batch_size": f"{recipe.batch_size}, remainder={recipe.remainder!r}",
            "order": f"shuffled each epoch, seed {self._cursor.seed}" if recipe.shuffle else "as in the files",
            **{role: _brief(selector) for role, selector in vars(recipe.roles).items() if selector is not None},
        }
        skipped = [f"skipped: {fault}" for fault in recipe.skipped.faults]
        return "\n".join([*(f"{name}: {text}" for name, text in lines.items()), *skipped, "", str(self.schema)])


def parts_of(dataset: RecordDataset) -> tuple[Recipe, Cursor]:
    if not isinstance(dataset, RecordDataset):
        raise TypeError(f"`dataset` must be what `parsed_tfrecords` returned. Received: {type(dataset).__name__}")
    return dataset._recipe, dataset._cursor


def _brief(selector: Selector) -> str:
    is_plain_dict = isinstance(selector, dict) and all(key == name for key, name in selector.items())
    return f"a dict of {listing(selector)}" if is_plain_dict else repr(selector)
