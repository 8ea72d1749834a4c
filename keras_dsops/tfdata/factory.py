"""`parsed_tfrecords`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from keras_dsops import storage
from keras_dsops.catalog.shards import open_shards
from keras_dsops.loader.selectors import Selector
from keras_dsops.options import Bucket, Pack, Service, Skip, Split, Tuning
from keras_dsops.records import naming
from keras_dsops.tfdata.request import Request


def parsed_tfrecords(
    files: naming.Files,
    features: Mapping[str, Any] | None = None,
    *,
    inputs: Selector | None = None,
    label: Selector | None = None,
    sample_weight: Selector | None = None,
    batch_size: int = 32,
    batching: Bucket | Pack | None = None,
    remainder: str = "keep",
    shuffle: bool = True,
    seed: int | None = None,
    where: Callable[..., Any] | None = None,
    validation_split: float | Split | None = None,
    subset: str | None = None,
    sample: Callable[..., Any] | str | None = None,
    augment: Any = None,
    transform: Callable[..., Any] | None = None,
    label_transform: Callable[..., Any] | None = None,
    training: bool | None = None,
    cache: bool | storage.Path = False,
    on_error: str | Skip = "raise",
    index: bool | str = "auto",
    service: str | Service | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Batches from TFRecord files, ready for `model.fit`.

    Every record arrives exactly once an epoch, or as often as asked, or there is an error that says why not.

    >>> train = parsed_tfrecords("data/train-*", label="species", batch_size=256)
    >>> model.fit(train, epochs=5)

    Args:
        files: A path, directory, glob or `name@N`, or a list of these.
        features: `None` to infer them, a `Schema`, or a dict from name to a `tf.io` spec, or to an `Image`, `Mask`,
            `Boxes`, `ClassLabel`, `Tensor` or `Padded`.
            A name that `inputs`, `label` or `sample_weight` uses and that is not in it is inferred.
        inputs: The shape of `x`. `None`: a dict of all features but label and weight. A name: that tensor.
            A list: those columns side by side. A dict of names and lists: a dict of those.
            A list's name may end in `:mask`, `:length`, `:segments`, `:positions`, `:next` or `:has_next`.
        label: `y`, in the same grammar.
        sample_weight: The weights, in the same grammar.
        batch_size: Rows in a batch; under a strategy, in the global batch.
        batching: For lists of varying length, a `Bucket` or a `Pack`. `None`: each batch is as wide as its longest.
        remainder: The short last batch: `"keep"`, `"drop"`, or `"pad"` it with rows of zero weight.
        shuffle: A new order each epoch. `False`: file order, then record order.
        seed: Fixes the orders. `None` follows `keras.utils.set_random_seed`.
        where: A function from features to a boolean for each record, as in `lambda f: f["day"] < 20`. It gets NumPy
            arrays of any stored features, a part of the data at a time. Text is `str`. A missing value is its default
            in `features`, or else 0 or `""`; `f.has("day")` tests for one.
        validation_split: The fraction of records set aside, or a `Split`. The parts do not depend on `seed`.
        subset: `"training"`, `"validation"`, or `"both"` for a pair whose second part is not shuffled.
        sample: How often each training record comes in an epoch: a function like `where` that gives rates, or
            `"balanced"` for an equal share of each class. A rate of 0.1 is a new tenth each epoch.
        augment: Keras image layers, which get images with their labels, masks and boxes; or a function from a batch
            and a seed to a batch. It runs only in training, before `transform`, and follows seed, epoch and step.
        transform: A function or Keras layer that is run on each batch of `x`. It gets `training`, if it takes that.
        label_transform: The same for `y`. It runs before `augment`, unless `y` holds pictures or boxes.
        training: Whether this data is trained on, which switches `sample`, `augment`, and the randomness of `Image`
            and `transform`. `None` is true for shuffled data and false for a validation subset; on other data
            `transform` keeps its own default.
        cache: `True` keeps the parsed, decoded features in memory; a local directory keeps them on disk, for later
            runs too. The batches are the same as without it.
        on_error: `"raise"`, or `Skip(max_records=...)`.
        index: `"auto"` uses an index that exists, builds one for up to 8 GiB of local data, and else streams.
            `True` and `False` force it. `where`, `sample`, `Split(by=)`, `batching`, `cache` and `service` always
            build one.
        service: The address of a tf.data service, or a `Service`, whose workers then read, decode and transform.
        tuning: A `Tuning`.

    Returns:
        A `RecordDataset` of `x`, `(x, y)` or `(x, y, w)`; two of them for `subset="both"`.
    """
    request = Request(**{name: value for name, value in locals().items() if name != "files"})
    with storage.listing_once():
        found = naming.resolve(files)
        return request.datasets(lambda options: open_shards(found, options.indexes(found, build="auto")))


def request_with_defaults(**keywords: Any) -> Request:
    parameters = inspect.signature(parsed_tfrecords).parameters
    return Request(**{field.name: parameters[field.name].default for field in dataclasses.fields(Request)} | keywords)
