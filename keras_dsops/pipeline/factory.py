"""`parsed_tfrecords`."""

import dataclasses
import inspect
import numbers
import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_dsops.catalog import faults, indexing
from keras_dsops.catalog.sources import Source, describe_files, gather_evidence, open_sources
from keras_dsops.internals.keras_requests import requests_are_visible
from keras_dsops.messages import DataError, check_choice, check_int, listing, warn
from keras_dsops.ops import service_probe
from keras_dsops.options import Service, Skip, Tuning
from keras_dsops.pipeline.cursor import Cursor
from keras_dsops.pipeline.dataset import RecordDataset
from keras_dsops.pipeline.graph import with_cache
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.parser import Parser
from keras_dsops.pipeline.recipe import Recipe, window_size
from keras_dsops.pipeline.roles import Roles, Selector, names_in
from keras_dsops.pipeline.stream_reader import StreamReader, Surprises
from keras_dsops.pipeline.transform import TAKE_TRAINING, Transform
from keras_dsops.plan.split import Split
from keras_dsops.records import paths, storage
from keras_dsops.records.index import FileIndex
from keras_dsops.schema.inference import Evidence
from keras_dsops.schema.needs import has_default
from keras_dsops.schema.schema import Schema, required_by
from keras_dsops.schema.targets import may_fill_unasked

MAX_BATCH_SIZE = 2**26


def parsed_tfrecords(
    files: paths.Files,
    features: Mapping[str, Any] | None = None,
    *,
    inputs: Selector | None = None,
    label: Selector | None = None,
    sample_weight: Selector | None = None,
    batch_size: int = 32,
    remainder: str = "keep",
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    transform: Callable[..., Any] | None = None,
    training: bool | None = None,
    cache: bool | paths.Path = False,
    on_error: str | Skip = "raise",
    index: bool | str = "auto",
    service: str | Service | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Batches from TFRecord files, ready for `model.fit`.

    Every record arrives exactly once an epoch, or there is an error that says why not.

    >>> train = parsed_tfrecords("data/train-*", label="species", batch_size=256)
    >>> model.fit(train, epochs=5)

    Args:
        files: A path, directory, glob or `name@N`, or a list of these.
        features: `None` to infer them, a `Schema`, or a dict from name to a `tf.io` spec, `Image` or `Tensor`.
            A name that `inputs`, `label` or `sample_weight` uses and that is not in it is inferred.
        inputs: The shape of `x`. `None`: a dict of all features but label and weight. A name: that tensor.
            A list: those columns side by side. A dict of names and lists: a dict of those.
        label: `y`, in the same grammar.
        sample_weight: The weights, in the same grammar.
        batch_size: Records in a batch; under a strategy, in the global batch.
        remainder: The short last batch: `"keep"`, `"drop"`, or `"pad"` it with rows of zero weight.
        shuffle: A new order each epoch. `False`: file order, then record order.
        seed: Fixes the orders. `None` follows `keras.utils.set_random_seed`.
        validation_split: The fraction of records set aside. The parts do not depend on `seed`.
        subset: `"training"`, `"validation"`, or `"both"` for a pair whose second part is not shuffled.
        transform: A function or Keras layer that is run on each batch of `x`. It gets `training`, if it takes that.
        training: Whether this data is trained on, which switches `Image`'s randomness and `transform`'s. `None` is
            true for shuffled data and false for a validation subset; on other data `transform` keeps its own default.
        cache: `True` keeps the parsed, decoded features in memory; a local directory keeps them on disk, for later
            runs too. The batches are the same as without it.
        on_error: `"raise"`, or `Skip(max_records=...)`.
        index: `"auto"` uses an index that exists, builds one for up to 8 GiB of local data, and else streams.
            `True` and `False` force it. `cache` and `service` always build one.
        service: The address of a tf.data service, or a `Service`, whose workers then read, decode and transform.
        tuning: A `Tuning`.

    Returns:
        A `RecordDataset` of `x`, `(x, y)` or `(x, y, w)`; two of them for `subset="both"`.
    """
    request = Request(**{name: value for name, value in locals().items() if name != "files"})
    found = paths.resolve(files)
    return request.datasets(open_sources(found, request.indexes(found, build="auto")))


@dataclasses.dataclass(frozen=True)
class Request:
    """The keywords of `parsed_tfrecords`, checked before any file is opened."""

    features: Mapping[str, Any] | None
    inputs: Selector | None
    label: Selector | None
    sample_weight: Selector | None
    batch_size: int
    remainder: str
    shuffle: bool
    seed: int | None
    validation_split: float | None
    subset: str | None
    transform: Callable[..., Any] | None
    training: bool | None
    cache: bool | paths.Path
    on_error: str | Skip
    index: bool | str
    service: str | Service | None
    tuning: Tuning | None

    @classmethod
    def with_defaults(cls, **keywords: Any) -> "Request":
        parameters = inspect.signature(parsed_tfrecords).parameters
        return cls(**{field.name: parameters[field.name].default for field in dataclasses.fields(cls)} | keywords)

    def __post_init__(self) -> None:
        if not (self.features is None or (isinstance(self.features, Mapping) and self.features)):
            raise TypeError(
                f"`features` must be None, a `Schema` or a dict from name to spec. Received: {self.features!r}. "
                "To choose features by name, use `inputs`."
            )
        for role in ("inputs", "label", "sample_weight"):
            names_in(getattr(self, role), role)
        check_int("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_choice("remainder", self.remainder, ("keep", "drop", "pad"))
        check_choice("shuffle", self.shuffle, (True, False))
        check_choice("training", self.training, (None, True, False))
        if self.training and self.subset == "validation":
            raise ValueError("A validation subset is never trained on. Leave out `training=True` or `subset`.")
        check_choice("index", self.index, ("auto", True, False))
        if self.label is None and (self.sample_weight is not None or self.remainder == "pad"):
            raise ValueError('`sample_weight` and `remainder="pad"` give `(x, y, w)`, so they need a `label`.')
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), 2**64 - 1)
        if not (self.transform is None or callable(self.transform)):
            raise TypeError(f"`transform` must be a function or a Keras layer. Received: {self.transform!r}")
        if self.on_error != "raise" and not isinstance(self.on_error, Skip):
            raise ValueError(f'`on_error` must be "raise" or `Skip(max_records=...)`. Received: {self.on_error!r}')
        if not isinstance(self.tuning, Tuning | None):
            raise TypeError(f"`tuning` must be a `Tuning`. Received: {self.tuning!r}")
        if not isinstance(self.cache, bool) and not (
            isinstance(self.cache, str | os.PathLike) and storage.is_local(os.fspath(self.cache))
        ):
            raise ValueError(f"`cache` must be True, False or a local directory. Received: {self.cache!r}")
        if self.cache is not False and self.service is not None:
            raise ValueError("With a `cache` there is no work left for a `service`. Pass only one of them.")
        if self.index is False and self._needs_index():
            raise ValueError(
                '`cache`, `service` and `Tuning(reader="portable")` need an index. Leave out `index=False`.'
            )
        if self.validation_split is not None or self.subset is not None:
            fraction = self.validation_split
            if not (isinstance(fraction, numbers.Real) and 1e-6 <= float(fraction) <= 1 - 1e-6):
                raise ValueError(f"`subset` needs a `validation_split` between 0 and 1. Received: {fraction!r}")
            check_choice("subset", self.subset, ("training", "validation", "both"))

    def indexes(self, files: Sequence[str], build: bool | str) -> list[FileIndex | None]:
        """`build` is what `index="auto"` means when nothing needs an index."""
        if service := self._service():
            service_probe.wait_for_workers(service_probe.split_address(service.address)[1], service.timeout)
        if self.index is False:
            return [None] * len(files)
        return indexing.find_indexes(files, True if self.index is True or self._needs_index() else build)

    def _service(self) -> Service | None:
        return self.service if isinstance(self.service, Service | None) else Service(self.service)

    def _needs_index(self) -> bool:
        return self.service is not None or self.cache is not False or (self.tuning or Tuning()).reader == "portable"

    def datasets(self, sources: Sequence[Source], stored: Schema | None = None) -> Any:
        skip = self.on_error if isinstance(self.on_error, Skip) else None
        faults.refuse_unreadable(sources, skip)
        evidence = gather_evidence(sources, stored)
        if not evidence.survey.records:
            raise DataError(f"There are no records in {describe_files(sources)}.")
        roles, schema, surprises = self._choose_features(evidence)
        parser = Parser(schema)
        sources, skipped = faults.exclude_misfits(sources, parser.needs, skip)
        skipped.report()
        tuning = self.tuning or Tuning()
        seed = random.randrange(2**31) if self.seed is None else int(self.seed)

        def dataset(subset: str | None, shuffle: bool) -> RecordDataset:
            split = Split(float(self.validation_split), subset) if subset and self.validation_split else None
            part = [dataclasses.replace(source, split=split) for source in sources]
            is_indexed = all(source.index for source in part)
            reader = (
                Layout.of(part, window_size(part, tuning, self._service()))
                if is_indexed
                else StreamReader(part, parser.needs, skip, surprises)
            )
            training = self._is_training(subset)
            recipe = Recipe(
                part,
                reader,
                skipped,
                Parser(schema, augment=bool(training)),
                roles,
                int(self.batch_size),
                self.remainder,
                shuffle,
                training,
                None if self.transform is None else Transform(self.transform, training),
                tuning,
                self._service(),
            )
            _refuse_empty(recipe, subset)
            recipe = recipe if self.cache is False else with_cache(recipe, self.cache)
            built = RecordDataset(recipe, Cursor(seed, self.seed is not None))
            _warn_of_unwanted_randomness(recipe)
            return built

        if self.remainder == "pad" and not requests_are_visible():
            warn(
                "This version of Keras does not show what it reads a dataset for, so `evaluate` and `predict` will "
                'count the rows that `remainder="pad"` adds. Use `remainder="keep"` for those, or upgrade keras_dsops.'
            )
        if self.subset == "both":
            return dataset("training", self.shuffle), dataset("validation", False)
        return dataset(self.subset, self.shuffle)

    def _is_training(self, subset: str | None) -> bool | None:
        """`None` if nothing says."""
        if subset == "validation":
            return False
        return (self.shuffle or None) if self.training is None else self.training

    def _choose_features(self, evidence: Evidence) -> tuple[Roles, Schema, Surprises]:
        given = self.features or {}
        targets = names_in(self.label, "label") + names_in(self.sample_weight, "sample_weight")
        inputs = self.inputs or {name: name for name in given or evidence.available() if name not in targets}
        names = list(dict.fromkeys([*(names_in(inputs, "inputs") if inputs else ()), *targets]))
        schema = evidence.choose(given, names, targets)
        if not inputs:
            raise DataError(f"No feature of {evidence.where} is left for `x`. Name some in `inputs`.")
        optional = set(schema) - required_by(schema)
        filled = {name for name in optional if name not in given and has_default(schema[name])}
        survey = evidence.survey
        if missing := sorted(name for name in filled if survey.missing(name)):
            warn(
                f"Missing from some records, and filled with 0, 0.0 or b'': {listing(missing, 50)}. "
                "For another value, pass `features={**infer_schema(files), name: spec_with_default}`."
            )
        known = None if self.features or self.inputs or evidence.is_described else {*survey.names, *schema}
        filled |= {name for name in targets if name in optional and may_fill_unasked(schema[name])}
        assumed_present = {name for name in filled if not survey.missing(name)}
        return Roles(inputs, self.label, self.sample_weight), schema, Surprises(assumed_present, known)


def _warn_of_unwanted_randomness(recipe: Recipe) -> None:
    if recipe.transform_is_random and recipe.training is None:
        warn(
            "`transform` is random, and runs on unshuffled data, which is usually for testing. Pass `training=False` "
            "to switch its randomness off, or `training=True` if this is training data."
        )
    elif recipe.transform_is_random and not recipe.training:
        warn(f"`transform` is random even on data that is not for training. {TAKE_TRAINING}")


def _refuse_empty(recipe: Recipe, subset: str | None) -> None:
    records = recipe.num_records
    if records is None and all(source.is_surveyed for source in recipe.sources):
        records = sum(source.kept_of(source.survey.records + source.survey.foreign) for source in recipe.sources)
    if records == 0:
        raise DataError(f"No records of {describe_files(recipe.sources)} are left for {subset or 'the dataset'}.")
    if records and not recipe.steps_for(records):
        raise DataError(f'`remainder="drop"` leaves nothing of {records} records at batch_size={recipe.batch_size}.')
