"""From arguments and files to the description of a dataset."""

import dataclasses
from collections.abc import Sequence

from keras_dsops.catalog import faults, indexing
from keras_dsops.catalog.choosing import Chooser
from keras_dsops.catalog.classes import warn_of_unmixed_classes, with_class_names, without_wrong_labels
from keras_dsops.catalog.columns import Catalog
from keras_dsops.catalog.inference import prepare_inference
from keras_dsops.catalog.lists import RecordLists, names_of_lists
from keras_dsops.catalog.shards import Shard, describe_files
from keras_dsops.catalog.undecodable import without_undecodable
from keras_dsops.loader.arguments import Arguments, Selectors, names_in
from keras_dsops.loader.description import FilesDescription, plan_for
from keras_dsops.loader.indexed import IndexedReader
from keras_dsops.loader.sides import Sides
from keras_dsops.loader.streamed import StreamedReader
from keras_dsops.messages import DataError, listing, warn
from keras_dsops.options import window_bytes
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import BatchSpec
from keras_dsops.records.index import FileIndex
from keras_dsops.schema.inference import Assumptions, SchemaInference
from keras_dsops.schema.pictures import Boxes, check_pictures
from keras_dsops.schema.schema import Schema, features_of, record_requirements, required_by, specs_of
from keras_dsops.schema.targets import check_targets, may_fill_unasked


def indexes_for(arguments: Arguments, files: Sequence[str]) -> list[FileIndex | None]:
    if arguments.index is False:
        return indexing.without_indexes(files)
    return indexing.find_indexes(files, True, could_stream=arguments.index == "auto" and not arguments.needs_index)


class Builder:
    """Chooses the features and checks the records of one call, once for all of its subsets.

    `stored` is a schema that describes the files, in place of any that lies beside them.
    """

    def __init__(self, arguments: Arguments, shards: Sequence[Shard], stored: Schema | None = None) -> None:
        given, skip = arguments.features or {}, arguments.skip
        faults.refuse_unreadable(shards, skip)
        inference = prepare_inference(shards, stored).settled(given)
        inference = dataclasses.replace(inference, has_one_record_a_batch=arguments.batch_size == 1)
        if not inference.feature_counts.records:
            raise DataError(f"There are no records in {describe_files(shards)}.")
        self._selectors, schema = _choose_features(arguments, inference)
        self._assumptions = _assumptions(arguments, inference, schema)
        self._never_empty = inference.feature_counts.never_empty()
        self._catalog = catalog = Catalog(shards, inference, given)
        self._skipped = skipped = faults.log_damage(shards, skip)
        self._chooser = Chooser(
            catalog, skipped, arguments.where, arguments.validation_split, arguments.sample_in_use, arguments.label
        )
        shards = self._chooser.kept(shards)
        gaps = set(filter(inference.feature_counts.missing, _filled_unasked(arguments, schema)))
        _warn_of_gaps(gaps - self._chooser.without_gaps(gaps, shards))
        shards = self._chooser.fitting(shards, record_requirements(schema))
        self._lists = RecordLists(catalog, skipped, schema, arguments.batching, window_bytes(arguments.tuning))
        if arguments.index is not False:
            shards = self._lists.fitting(shards)
            schema = with_class_names(catalog, schema, shards)
            shards = without_wrong_labels(catalog, skipped, schema, shards)
            shards = without_undecodable(catalog, skipped, features_of(schema), shards) if skip else shards
        self._shards, self._schema, self._sides = shards, schema, Sides()
        for name in ("sample", "augment"):
            if getattr(arguments, name) is not None and arguments.is_training is None:
                warn(
                    f"`{name}` is only for training, so it is off on unshuffled data. Pass `training=True` or `False`."
                )

    def description(self, arguments: Arguments) -> FilesDescription:
        """`arguments` are those of one subset. After a position has switched the sides, the result is another."""
        shards, sample = self._chooser.side(self._shards, arguments.subset, self._sides.are_by_name), None
        if not _records_up_to(1, shards):
            raise DataError(f"No records of {describe_files(shards)} are left for {arguments.subset or 'the dataset'}.")
        if arguments.is_training:
            shards, sample = self._chooser.sampled(shards)
        self._skipped.report()
        batch_spec = BatchSpec(int(arguments.batch_size), arguments.remainder, arguments.shuffle)
        _refuse_no_batch(sample.rows if sample else _records_up_to(batch_spec.batch_size, shards), batch_spec)
        check_pictures(features_of(self._schema), bool(arguments.is_training), arguments.cache is not False)
        reader = self._reader(arguments, shards)
        plan = plan_for(reader, batch_spec, sample)
        if isinstance(plan, EpochPlan):
            if arguments.is_training and isinstance(arguments.label, str):
                warn_of_unmixed_classes(self._catalog, arguments.label, shards, plan)
            if arguments.batching:
                plan = arguments.batching.arranger(self._lists, shards, plan).applied_to(plan)
                _refuse_no_batch(plan.rows, batch_spec)
        return FilesDescription(
            arguments=arguments,
            catalog=self._catalog,
            schema=self._schema,
            selectors=self._selectors,
            never_empty=self._never_empty,
            skipped=self._skipped.faults,
            chosen=[shard.chosen for shard in self._shards],
            sides=[self._sides] if self._chooser.has_new_sides else [],
            reader=reader,
            sample=sample,
            plan=plan,
        )

    def _reader(self, arguments: Arguments, shards: Sequence[Shard]) -> IndexedReader | StreamedReader:
        if arguments.index is False:
            return StreamedReader(shards, arguments, self._schema, self._never_empty, self._assumptions)
        return IndexedReader(shards, arguments)


def _choose_features(arguments: Arguments, inference: SchemaInference) -> tuple[Selectors, Schema]:
    given = arguments.features or {}
    labels, weights = names_in(arguments.label, "label"), names_in(arguments.sample_weight, "sample_weight")
    targets = labels + weights
    taken = [*targets, *(spec.labels for spec in specs_of(given).values() if isinstance(spec, Boxes))]
    inputs = arguments.inputs or {name: name for name in given or inference.available() if name not in taken}
    lists = names_of_lists(arguments.batching)
    if derived := [name for name in lists if inference.derived(name, given)]:
        raise ValueError(f"`by` must name a stored list, but {derived[0]!r} is derived from one. Name that.")
    names = list(dict.fromkeys([*(names_in(inputs, "inputs") if inputs else ()), *targets, *lists]))
    schema = inference.choose(given, names, targets, lists)
    check_targets(schema, labels, weights, lists, arguments.is_packed, inference)
    if not inputs:
        raise DataError(f"No feature of {inference.where} is left for `x`. Name some in `inputs`.")
    return Selectors(inputs, arguments.label, arguments.sample_weight), schema


def _filled_unasked(arguments: Arguments, schema: Schema) -> set[str]:
    """The features that inference gave a default."""
    inferred = set(schema) - required_by(schema) - set(arguments.features or ())
    return {feature.name for feature in features_of(schema) if feature.name in inferred and feature.has_default}


def _assumptions(arguments: Arguments, inference: SchemaInference, schema: Schema) -> Assumptions:
    counts = inference.feature_counts
    targets = {*names_in(arguments.label, "label"), *names_in(arguments.sample_weight, "sample_weight")}
    filled = _filled_unasked(arguments, schema)
    filled |= {name for name in targets - required_by(schema) if may_fill_unasked(specs_of(schema)[name])}
    known = counts.keys_with_values | {(each.key, each.is_list) for each in record_requirements(schema)}
    wants_all = not (arguments.features or arguments.inputs or inference.is_described)
    inferred = None if wants_all else set(schema) - set(arguments.features or ())
    return Assumptions({name for name in filled if not counts.missing(name)}, known, inferred)


def _warn_of_gaps(names: set[str]) -> None:
    if names:
        warn(
            f"Missing from some records, and filled with 0, 0.0 or b'': {listing(sorted(names), 50)}. "
            "For another value, pass `features={**infer_schema(files), name: spec_with_default}`."
        )


def _records_up_to(limit: int, shards: Sequence[Shard]) -> int:
    """`limit` if they have more, or if that is not known."""
    records = 0
    for shard in shards:
        counts = shard.feature_counts
        stored = counts.records + counts.foreign if shard.is_counted else shard.declared_records
        if stored is None or (records := records + shard.kept_of(stored)) >= limit:
            return limit
    return records


def _refuse_no_batch(rows: int, batch_spec: BatchSpec) -> None:
    if not batch_spec.steps_for(rows):
        raise DataError(f'`remainder="drop"` leaves nothing of {rows} rows at batch_size={batch_spec.batch_size}.')
