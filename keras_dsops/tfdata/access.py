"""What the packages that build on a `RecordDataset` may ask of it. None of this is public."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops.loader.positions import Positions
from keras_dsops.loader.selectors import Selectors, names_in
from keras_dsops.loader.sides import Follower
from keras_dsops.ops import internals
from keras_dsops.plan.window import Share
from keras_dsops.schema.schema import Schema
from keras_dsops.tfdata.arranged import one_record_a_row
from keras_dsops.tfdata.chunks import PassStart
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.derived import DerivedDataset
from keras_dsops.tfdata.graph import passes
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.traits import Traits


def _checked(dataset: RecordDataset) -> RecordDataset:
    if not isinstance(dataset, RecordDataset):
        raise TypeError(f"`dataset` must be what `parsed_tfrecords` returned. Received: {type(dataset).__name__}")
    return dataset


def traits_of(dataset: RecordDataset) -> Traits:
    return _checked(dataset)._traits


def positions_of(dataset: RecordDataset) -> Positions:
    return _checked(dataset)._positions


def follow_sides(follower: Follower, dataset: tf.data.Dataset) -> None:
    """Has the follower rebuilt whenever the dataset is."""
    if isinstance(dataset, DerivedDataset):
        dataset._add_follower(follower)


def selectors_of(dataset: RecordDataset) -> Selectors:
    return _checked(dataset)._recipe.selectors


def transform_of(dataset: RecordDataset) -> Callable[..., Any] | None:
    transform = _checked(dataset)._recipe.transform
    return transform.function if transform else None


def changes_batches(dataset: RecordDataset) -> bool:
    return bool(dataset._recipe.transform or dataset._recipe.augment)


def request_parser(dataset: RecordDataset) -> Callable[[tf.Tensor], dict[str, Any]]:
    """From serialized records, which need no label, to the features that `x` is made of, with a row for each."""
    recipe = _checked(dataset)._recipe.ingredients[0]
    names, arranger = names_in(recipe.selectors.inputs, "inputs"), recipe.plan.arranger
    parser = Parser(dataset.schema.select(names))
    if arranger is None:
        return parser.function
    if parser.schema.keys().isdisjoint(arranger.limits):
        parser = Parser(dataset.schema.select([*names, next(iter(arranger.limits))]))

    def features(records: tf.Tensor) -> dict[str, Any]:
        with internals.tracing(own_code=True):
            return one_record_a_row(parser, arranger, parser.drawn(parser.columns(parser.parse(records))))

    return tf.function(features, autograph=False)


def share_of(dataset: RecordDataset, share: Share) -> Callable[[PassStart], tf.data.Dataset]:
    """Builds a pass over one worker's rows of each batch."""
    return dataset._recipe.for_share(share).one_pass


def one_at_a_time(dataset: RecordDataset, selectors: Selectors, schema: Schema) -> RecordDataset:
    """The dataset's next epochs in batches of one record, which need no padding, read with other roles and specs."""
    recipe = dataclasses.replace(dataset._recipe, selectors=selectors, feeds_model=False)
    if schema != dataset.schema:
        parser = Parser(schema, augment=bool(recipe.parser.augments))
        recipe = dataclasses.replace(recipe, source=recipe.source.direct(), parser=parser)
    return RecordDataset(recipe.rebatched(batch_size=1, remainder="keep"), dataset._cursor)


def stages_of(dataset: RecordDataset) -> dict[str, tf.data.Dataset]:
    """Each stage without end, for timing. A later one repeats a chunk that is in memory, so nothing holds it up."""
    recipe, zero = dataset._recipe, tf.constant(0, tf.int64)
    read = passes(dataset._cursor, functools.partial(recipe.source.direct().records, recipe.reading), None)
    with internals.tracing(own_code=True):
        parsed = recipe.reading.parsed(tf.data.Dataset.from_tensors(next(iter(read))).repeat())
        repeated = parsed._replace(dataset=tf.data.Dataset.from_tensors(next(iter(parsed.dataset))).repeat())
        decoded = recipe.assembly.batches(repeated, PassStart(zero, zero))
    return {"read": read.repeat(), "parse": parsed.dataset, "decode": decoded}
