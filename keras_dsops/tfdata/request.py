"""From the arguments of `parsed_tfrecords`, and some shards, to datasets."""

import dataclasses
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_dsops import storage
from keras_dsops.catalog import faults
from keras_dsops.catalog.choosing import Chooser
from keras_dsops.catalog.classes import warn_of_unmixed_classes, with_class_names, without_wrong_labels
from keras_dsops.catalog.columns import Catalog
from keras_dsops.catalog.inference import prepare_inference
from keras_dsops.catalog.lists import Lengths, ListPlanner
from keras_dsops.catalog.shards import Shard, describe_files
from keras_dsops.catalog.undecodable import without_undecodable
from keras_dsops.internals.fit import calls_are_visible
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.selectors import Selector, Selectors, names_in
from keras_dsops.loader.sides import Sides
from keras_dsops.messages import DataError, check_choice, check_int, listing, warn
from keras_dsops.options import Bucket, Pack, Service, Skip, Split, Tuning, names_of_lists, window_bytes
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import BatchSpec
from keras_dsops.schema.class_label import ClassLabel
from keras_dsops.schema.inference import Assumptions, SchemaInference
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.pictures import Boxes, check_pictures
from keras_dsops.schema.plain import feature_of
from keras_dsops.schema.schema import Schema, features_of, record_requirements, required_by, specs_of
from keras_dsops.schema.targets import check_targets, may_fill_unasked
from keras_dsops.tfdata.augment import Augment, check_augment, warn_of_augmenting_in_transform
from keras_dsops.tfdata.base import Selection
from keras_dsops.tfdata.choice import SourceOptions
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.recipe import Recipe, plan_for
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.tfdata.transform import TAKE_TRAINING, Transform

MAX_BATCH_SIZE = 2**26


@dataclasses.dataclass(frozen=True)
class Request:
    """The keywords of `parsed_tfrecords`, checked before any file is opened."""

    features: Mapping[str, Any] | None
    inputs: Selector | None
    label: Selector | None
    sample_weight: Selector | None
    batch_size: int
    batching: Bucket | Pack | None
    remainder: str
    shuffle: bool
    seed: int | None
    where: Callable[..., Any] | None
    validation_split: float | Split | None
    subset: str | None
    sample: Callable[..., Any] | str | None
    augment: Any
    transform: Callable[..., Any] | None
    label_transform: Callable[..., Any] | None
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
        for name in ("transform", "label_transform"):
            if not ((function := getattr(self, name)) is None or callable(function)):
                raise TypeError(f"`{name}` must be a function or a Keras layer. Received: {function!r}")
        if self.label is None and self.label_transform is not None:
            raise ValueError("`label_transform` needs a `label`.")
        check_augment(self.augment)
        if self.on_error != "raise" and not isinstance(self.on_error, Skip):
            raise ValueError(f'`on_error` must be "raise" or `Skip(max_records=...)`. Received: {self.on_error!r}')
        if not isinstance(self.tuning, Tuning | None):
            raise TypeError(f"`tuning` must be a `Tuning`. Received: {self.tuning!r}")
        if not (self.where is None or callable(self.where)):
            raise TypeError(f"`where` must be a function, as in `lambda f: f['day'] < 20`. Received: {self.where!r}")
        if not (
            self.sample is None or callable(self.sample) or (isinstance(self.sample, str) and self.sample == "balanced")
        ):
            raise ValueError(
                '`sample` must be "balanced" or a function that gives rates, as in `lambda f: 0.1` for a new tenth '
                f"each epoch. Received: {self.sample!r}"
            )
        if not isinstance(self.batching, Bucket | Pack | None):
            raise TypeError(
                f"`batching` must be a `Bucket` or a `Pack`, as in `Bucket('tokens')`. Received: {self.batching!r}"
            )
        if isinstance(self.batching, Pack) and self._sample is not None:
            raise ValueError(
                "`sample` takes other records each epoch, which `Pack` would put into another number of rows. Choose "
                "the records of each rate with `where`, pack them apart, and `mix` those datasets."
            )
        if self.split:
            check_choice("subset", self.subset, ("training", "validation", "both"))
        elif self.subset is not None:
            raise ValueError("`subset` needs a `validation_split` between 0 and 1, or a `Split`. Received: None")
        _ = self.source_options  # They check themselves.

    @functools.cached_property
    def split(self) -> Split | None:
        return (
            self.validation_split if isinstance(self.validation_split, Split | None) else Split(self.validation_split)
        )

    @property
    def _sample(self) -> Callable[..., Any] | str | None:
        """`sample`, unless no subset is trained on."""
        return self.sample if self._is_training(self.subset) else None

    @functools.cached_property
    def source_options(self) -> SourceOptions:
        service = self.service if isinstance(self.service, Service | None) else Service(self.service)
        skip = self.on_error if isinstance(self.on_error, Skip) else None
        users = (self.where, self._sample, self.split and self.split.by, self.batching)
        reads_columns = any(user is not None for user in users)
        index = True if self.index == "auto" and checks_values(self.features or {}, skip) else self.index
        return SourceOptions(index, self.cache, service, self.tuning or Tuning(), skip, reads_columns)

    def datasets(self, open_shards: Callable[[SourceOptions], Sequence[Shard]], stored: Schema | None = None) -> Any:
        sides = Sides()
        recipe_of = self._recipes(open_shards(self.source_options), stored, sides)
        seed = random.randrange(2**31) if self.seed is None else int(self.seed)

        def twin(subset: str | None, shuffle: bool, index: bool) -> Recipe:
            tuning = dataclasses.replace(self.source_options.tuning, reader="fast")
            other = dataclasses.replace(self, index=index, cache=False, service=None, tuning=tuning)
            with storage.listing_once():
                return other._recipes(open_shards(other.source_options), stored, sides)(subset, shuffle)

        def with_twin(subset: str | None, shuffle: bool) -> Recipe:
            recipe = recipe_of(subset, shuffle)
            if self.source_options.reads_columns or self.index is False:
                return recipe
            other = functools.partial(twin, subset, shuffle, not recipe.source.can_seek)
            return dataclasses.replace(recipe, twin=other)

        def dataset(subset: str | None, shuffle: bool) -> RecordDataset:
            remake = functools.partial(with_twin, subset, shuffle)
            built = RecordDataset(recipe := remake(), Cursor(seed, self.seed is not None), remake)
            if recipe.transform and recipe.transform.is_random:
                _warn_of_unwanted_randomness(recipe.training)
            return built

        for name in ("sample", "augment"):
            if getattr(self, name) is not None and self._is_training(self.subset) is None:
                warn(
                    f"`{name}` is only for training, so it is off on unshuffled data. Pass `training=True` or `False`."
                )
        if self.remainder == "pad" and not calls_are_visible():
            warn(
                "This version of Keras does not show what it reads a dataset for, so `evaluate` and `predict` will "
                'count the rows that `remainder="pad"` adds. Use `remainder="keep"` for those, or upgrade keras_dsops.'
            )
        if self.subset == "both":
            return dataset("training", self.shuffle), dataset("validation", False)
        return dataset(self.subset, self.shuffle)

    def _recipes(
        self, shards: Sequence[Shard], stored: Schema | None, sides: Sides
    ) -> Callable[[str | None, bool], Recipe]:
        """Checks the shards, and gives a function from a subset and whether to shuffle it to a recipe."""
        options = self.source_options
        faults.refuse_unreadable(shards, options.skip)
        inference = prepare_inference(shards, stored).settled(self.features or {})
        inference = dataclasses.replace(inference, has_one_record_a_batch=self.batch_size == 1)
        if not inference.feature_counts.records:
            raise DataError(f"There are no records in {describe_files(shards)}.")
        selectors, schema, assumptions, gaps = self._choose_features(inference)
        never_empty = inference.feature_counts.never_empty()
        catalog, skipped = Catalog(shards, inference, self.features or {}), faults.log_damage(shards, options.skip)
        chooser = Chooser(catalog, skipped, self.where, self.split, self._sample, self.label)
        shards = chooser.kept(shards)
        _warn_of_gaps(gaps - chooser.without_gaps(gaps, shards))
        shards = chooser.fitting(shards, record_requirements(schema))
        lists = ListPlanner(Lengths(catalog, skipped), schema, self.batching, window_bytes(options.tuning))
        if all(shard.index for shard in shards):
            shards = lists.fitting(shards)
            schema = with_class_names(catalog, schema, shards)
            shards = without_wrong_labels(catalog, skipped, schema, shards)
            shards = without_undecodable(catalog, skipped, features_of(schema), shards) if options.skip else shards

        def recipe(subset: str | None, shuffle: bool) -> Recipe:
            part, sample, training = chooser.side(shards, subset, sides.are_by_name), None, self._is_training(subset)
            _refuse_empty(part, subset)
            if training:
                part, sample = chooser.sampled(part)
            skipped.report()
            batching = BatchSpec(int(self.batch_size), self.remainder, shuffle)
            _refuse_no_batch(sample.rows if sample else _records_up_to(batching.batch_size, part), batching)
            check_pictures(features_of(schema), bool(training), self.cache is not False)
            parser = Parser(schema, bool(training), never_empty, self.cache is not False)
            selection = Selection([shard.chosen for shard in shards], repr(self.split), subset)
            source = options.source(part, parser, assumptions, selection)
            plan = plan_for(source, batching, sample)
            if training and isinstance(self.label, str) and isinstance(plan, EpochPlan):
                warn_of_unmixed_classes(catalog, self.label, part, plan)
            if isinstance(plan, EpochPlan) and (arranger := lists.arranger(part, plan)):
                plan = arranger.applied_to(plan)
                _refuse_no_batch(plan.rows, batching)
            stages = self._augment_and_transform(parser, selectors, training)
            built = Recipe(
                source, plan, sample, catalog, skipped.faults, parser, selectors, training, *stages, options.tuning
            )
            return dataclasses.replace(built, sides=[sides]) if chooser.has_new_sides else built

        return recipe

    def _augment_and_transform(
        self, parser: Parser, selectors: Selectors, training: bool | None
    ) -> tuple[Augment | None, Transform | None]:
        """Classes are made one-hot before they are blended, but masks and boxes are moved before they are encoded."""
        augment, later = None, self.label_transform
        if training and self.augment is not None:
            in_groups = {name for image_group in parser.image_groups for name in image_group.names}
            is_first = later is not None and in_groups.isdisjoint(names_in(self.label, "label"))
            first, later = (Transform(None, training, later), None) if is_first else (None, later)
            augment = Augment(self.augment, selectors, parser.features, first)
        if training:
            warn_of_augmenting_in_transform(self.transform, selectors, parser.image_groups)
        return augment, None if self.transform is None and later is None else Transform(self.transform, training, later)

    def _is_training(self, subset: str | None) -> bool | None:
        """`None` if nothing says."""
        if subset == "validation":
            return False
        return (self.shuffle or None) if self.training is None else self.training

    def _choose_features(self, inference: SchemaInference) -> tuple[Selectors, Schema, Assumptions, set[str]]:
        """Last come the features whose gaps are filled unasked."""
        given = self.features or {}
        labels, weights = names_in(self.label, "label"), names_in(self.sample_weight, "sample_weight")
        targets = labels + weights
        taken = [*targets, *(spec.labels for spec in given.values() if isinstance(spec, Boxes))]
        inputs = self.inputs or {name: name for name in given or inference.available() if name not in taken}
        lists = names_of_lists(self.batching)
        if derived := [name for name in lists if inference.derived(name, given)]:
            raise ValueError(f"`by` must name a stored list, but {derived[0]!r} is derived from one. Name that.")
        names = list(dict.fromkeys([*(names_in(inputs, "inputs") if inputs else ()), *targets, *lists]))
        schema = inference.choose(given, names, targets, lists)
        check_targets(schema, labels, weights, self.batching, inference)
        if not inputs:
            raise DataError(f"No feature of {inference.where} is left for `x`. Name some in `inputs`.")
        optional = set(schema) - required_by(schema)
        filled = {
            name for name in optional if name not in given and feature_of(name, specs_of(schema)[name]).has_default
        }
        feature_counts = inference.feature_counts
        gaps = {name for name in filled if feature_counts.missing(name)}
        known = feature_counts.keys_with_values | {
            (requirement.key, requirement.is_list) for requirement in record_requirements(schema)
        }
        wants_all = not (self.features or self.inputs or inference.is_described)
        inferred = None if wants_all else set(schema) - set(given)
        filled |= {name for name in targets if name in optional and may_fill_unasked(specs_of(schema)[name])}
        assumed_present = {name for name in filled if not feature_counts.missing(name)}
        assumptions = Assumptions(assumed_present, known, inferred)
        return Selectors(inputs, self.label, self.sample_weight), schema, assumptions, gaps


def checks_values(specs: Mapping[str, Any], skip: Skip | None) -> bool:
    """Whether these specs want the records checked when the dataset is built, which needs an index."""

    def is_checked(name: str, spec: Any) -> bool:
        is_limited = isinstance(spec, Padded) and spec.length and not spec.truncate
        return bool(is_limited or isinstance(spec, ClassLabel | Boxes) or (skip and feature_of(name, spec).decoder))

    return any(is_checked(name, spec) for name, spec in specs.items())


def _warn_of_gaps(names: set[str]) -> None:
    if names:
        warn(
            f"Missing from some records, and filled with 0, 0.0 or b'': {listing(sorted(names), 50)}. "
            "For another value, pass `features={**infer_schema(files), name: spec_with_default}`."
        )


def _warn_of_unwanted_randomness(training: bool | None) -> None:
    if training is None:
        warn(
            "`transform` is random, and runs on unshuffled data, which is usually for testing. Pass `training=False` "
            "to switch its randomness off, or `training=True` if this is training data."
        )
    elif not training:
        warn(f"`transform` is random even on data that is not for training. {TAKE_TRAINING}")


def _records_up_to(limit: int, shards: Sequence[Shard]) -> int:
    """`limit` if they have more, or if that is not known."""
    records = 0
    for shard in shards:
        stored = (
            shard.feature_counts.records + shard.feature_counts.foreign if shard.is_counted else shard.declared_records
        )
        if stored is None or (records := records + shard.kept_of(stored)) >= limit:
            return limit
    return records


def _refuse_empty(shards: Sequence[Shard], subset: str | None) -> None:
    if not _records_up_to(1, shards):
        raise DataError(f"No records of {describe_files(shards)} are left for {subset or 'the dataset'}.")


def _refuse_no_batch(rows: int, batching: BatchSpec) -> None:
    if not batching.steps_for(rows):
        raise DataError(f'`remainder="drop"` leaves nothing of {rows} rows at batch_size={batching.batch_size}.')
