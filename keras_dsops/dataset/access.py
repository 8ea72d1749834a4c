"""What the packages that build on a `RecordDataset` may ask of it. None of this is public."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.batches.arranged import one_record_a_row
from keras_dsops.batches.chunks import PassStart
from keras_dsops.batches.roles import Roles, names_in
from keras_dsops.dataset.derived import DerivedDataset
from keras_dsops.dataset.record_dataset import RecordDataset
from keras_dsops.decode.parser import Parser
from keras_dsops.passes.graph import passes
from keras_dsops.passes.positions import Positions
from keras_dsops.passes.sides import Follower
from keras_dsops.passes.traits import Traits
from keras_dsops.plan.window import Share
from keras_dsops.schema.schema import Schema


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


def roles_of(dataset: RecordDataset) -> Roles:
    return _checked(dataset)._recipe.roles


def transform_of(dataset: RecordDataset) -> Callable[..., Any] | None:
    transform = _checked(dataset)._recipe.transform
    return transform.function if transform else None


def changes_batches(dataset: RecordDataset) -> bool:
    return bool(dataset._recipe.transform or dataset._recipe.augment)


def request_parser(dataset: RecordDataset) -> Callable[[tf.Tensor], dict[str, Any]]:
    """From serialized records, which need no label, to the features that `x` is made of, with a row for each."""
    recipe = _checked(dataset)._recipe.ingredients[0]
    names, arranger = names_in(recipe.roles.inputs, "inputs"), recipe.plan.arranger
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


def one_at_a_time(dataset: RecordDataset, roles: Roles, schema: Schema) -> RecordDataset:
    """The dataset's next epochs in batches of one record, which need no padding, read with other roles and specs."""
    recipe = dataclasses.replace(dataset._recipe, roles=roles, feeds_model=False)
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
