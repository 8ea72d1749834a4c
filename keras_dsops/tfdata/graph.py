"""A dataset whose every pass is the next epoch."""

import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_dsops.loader.cursor import Cursor
from keras_dsops.ops import internals, stages
from keras_dsops.ops.common import variant_of
from keras_dsops.ops.python_calls import FunctionOwner, call_python
from keras_dsops.tfdata.chunks import PassStart


def passes(
    cursor: Cursor,
    build: Callable[[PassStart], tf.data.Dataset],
    steps: int | None,
    check: Callable[[Cursor], None] | None = None,
) -> tf.data.Dataset:
    """A dataset that is `build(start)` for the cursor's next epoch, each time it is read. `check` comes first."""

    owner = FunctionOwner()
    weak_owner = weakref.proxy(owner)

    def begin_pass() -> list[np.ndarray | np.int64]:
        if check:
            check(cursor)
        epoch, first_step = cursor.begin_pass()
        # The pass's stages hold its seed, so their threads keep the functions even if the dataset goes first.
        return [weak_owner.kept_alive_by(epoch.seed), *map(np.int64, (first_step, epoch.number, epoch.run_seed))]

    def begin(_: tf.Tensor) -> tf.data.Dataset:
        fields = call_python(begin_pass, [], [tf.int64] * len(PassStart._fields))
        return build(PassStart(*(tf.reshape(field, []) for field in fields)))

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
