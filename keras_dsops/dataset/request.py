"""From the arguments of `parsed_tfrecords`, and some shards, to datasets."""

import dataclasses
import functools
import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_dsops import storage
from keras_dsops.batches.roles import Roles, Selector, names_in
from keras_dsops.batches.transform import TAKE_TRAINING, Transform
from keras_dsops.catalog import faults
from keras_dsops.catalog.evidence import gather_evidence
from keras_dsops.catalog.shards import Shard, describe_files
from keras_dsops.dataset.record_dataset import RecordDataset
from keras_dsops.decode.parser import Parser
from keras_dsops.features.kinds import feature_of
from keras_dsops.internals.keras_requests import requests_are_visible
from keras_dsops.messages import DataError, check_choice, check_int, listing, warn
from keras_dsops.options import Service, Skip, Tuning
from keras_dsops.passes.cursor import Cursor
from keras_dsops.passes.recipe import Recipe
from keras_dsops.plan.split import Split
from keras_dsops.plan.window import Batching
from keras_dsops.schema.assumptions import Assumptions
from keras_dsops.schema.inference import Evidence
from keras_dsops.schema.schema import Schema, record_needs, required_by
from keras_dsops.schema.targets import may_fill_unasked
from keras_dsops.sources.choice import SourceOptions

MAX_BATCH_SIZE = 2**26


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
    cache: bool | storage.Path
    on_error: str | Skip
    index: bool | str
    service: str | Service | None
    tuning: Tuning | None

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
        _ = self.source_options  # They check themselves.
        if self.validation_split is not None or self.subset is not None:
            fraction = self.validation_split
            if not (isinstance(fraction, numbers.Real) and 1e-6 <= float(fraction) <= 1 - 1e-6):
                raise ValueError(f"`subset` needs a `validation_split` between 0 and 1. Received: {fraction!r}")
            check_choice("subset", self.subset, ("training", "validation", "both"))

    @functools.cached_property
    def source_options(self) -> SourceOptions:
        service = self.service if isinstance(self.service, Service | None) else Service(self.service)
        skip = self.on_error if isinstance(self.on_error, Skip) else None
        return SourceOptions(self.index, self.cache, service, self.tuning or Tuning(), skip)

    def datasets(self, open_shards: Callable[[SourceOptions], Sequence[Shard]], stored: Schema | None = None) -> Any:
        recipe_of = self._recipes(open_shards(self.source_options), stored)
        seed = random.randrange(2**31) if self.seed is None else int(self.seed)

        def streamed_twin(subset: str | None, shuffle: bool) -> Recipe:
            tuning = dataclasses.replace(self.source_options.tuning, reader="fast")
            twin = dataclasses.replace(self, index=False, cache=False, service=None, tuning=tuning)
            return twin._recipes(open_shards(twin.source_options), stored)(subset, shuffle)

        def dataset(subset: str | None, shuffle: bool) -> RecordDataset:
            twin = functools.partial(streamed_twin, subset, shuffle)
            recipe = dataclasses.replace(recipe_of(subset, shuffle), streamed_twin=twin)
            built = RecordDataset(recipe, Cursor(seed, self.seed is not None))
            if recipe.transform and recipe.transform.is_random:
                _warn_of_unwanted_randomness(recipe.training)
            return built

        if self.remainder == "pad" and not requests_are_visible():
            warn(
                "This version of Keras does not show what it reads a dataset for, so `evaluate` and `predict` will "
                'count the rows that `remainder="pad"` adds. Use `remainder="keep"` for those, or upgrade keras_dsops.'
            )
        if self.subset == "both":
            return dataset("training", self.shuffle), dataset("validation", False)
        return dataset(self.subset, self.shuffle)

    def _recipes(self, shards: Sequence[Shard], stored: Schema | None) -> Callable[[str | None, bool], Recipe]:
        """Checks the shards, and gives a function from a subset and whether to shuffle it to a recipe."""
        options = self.source_options
        faults.refuse_unreadable(shards, options.skip)
        evidence = gather_evidence(shards, stored)
        if not evidence.survey.records:
            raise DataError(f"There are no records in {describe_files(shards)}.")
        roles, schema, assumptions = self._choose_features(evidence)
        never_empty = evidence.survey.never_empty()
        shards, skipped = faults.exclude_misfits(shards, record_needs(schema), options.skip)
        skipped.report()

        def recipe(subset: str | None, shuffle: bool) -> Recipe:
            split = Split(float(self.validation_split), subset) if subset and self.validation_split else None
            part = [dataclasses.replace(shard, split=split) for shard in shards]
            batching, training = Batching(int(self.batch_size), self.remainder, shuffle), self._is_training(subset)
            _refuse_empty(part, batching, subset)
            parser = Parser(schema, bool(training), never_empty)
            source = options.source(part, parser, assumptions)
            transform = None if self.transform is None else Transform(self.transform, training)
            return Recipe(
                source, source.plan(batching), skipped.faults, parser, roles, training, transform, options.tuning
            )

        return recipe

    def _is_training(self, subset: str | None) -> bool | None:
        """`None` if nothing says."""
        if subset == "validation":
            return False
        return (self.shuffle or None) if self.training is None else self.training

    def _choose_features(self, evidence: Evidence) -> tuple[Roles, Schema, Assumptions]:
        given = self.features or {}
        targets = names_in(self.label, "label") + names_in(self.sample_weight, "sample_weight")
        inputs = self.inputs or {name: name for name in given or evidence.available() if name not in targets}
        names = list(dict.fromkeys([*(names_in(inputs, "inputs") if inputs else ()), *targets]))
        schema = evidence.choose(given, names, targets)
        if not inputs:
            raise DataError(f"No feature of {evidence.where} is left for `x`. Name some in `inputs`.")
        optional = set(schema) - required_by(schema)
        filled = {name for name in optional if name not in given and feature_of(name, schema[name]).has_default}
        survey = evidence.survey
        if missing := sorted(name for name in filled if survey.missing(name)):
            warn(
                f"Missing from some records, and filled with 0, 0.0 or b'': {listing(missing, 50)}. "
                "For another value, pass `features={**infer_schema(files), name: spec_with_default}`."
            )
        known = None if self.features or self.inputs or evidence.is_described else {*survey.names, *schema}
        filled |= {name for name in targets if name in optional and may_fill_unasked(schema[name])}
        assumed_present = {name for name in filled if not survey.missing(name)}
        return Roles(inputs, self.label, self.sample_weight), schema, Assumptions(assumed_present, known)


def _warn_of_unwanted_randomness(training: bool | None) -> None:
    if training is None:
        warn(
            "`transform` is random, and runs on unshuffled data, which is usually for testing. Pass `training=False` "
            "to switch its randomness off, or `training=True` if this is training data."
        )
    elif not training:
        warn(f"`transform` is random even on data that is not for training. {TAKE_TRAINING}")


def _refuse_empty(shards: Sequence[Shard], batching: Batching, subset: str | None) -> None:
    records = 0
    for shard in shards:
        stored = shard.survey.records + shard.survey.foreign if shard.is_surveyed else shard.declared_records
        if stored is None or (records := records + shard.kept_of(stored)) >= batching.batch_size:
            return
    if not records:
        raise DataError(f"No records of {describe_files(shards)} are left for {subset or 'the dataset'}.")
    if not batching.steps_for(records):
        raise DataError(f'`remainder="drop"` leaves nothing of {records} records at batch_size={batching.batch_size}.')
