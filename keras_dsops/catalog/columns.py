"""The columns of some indexed shards: read from the records once, and from the cache directory after that."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_dsops.catalog import indexing
from keras_dsops.catalog.blocks import block_ranges, checked_blocks
from keras_dsops.catalog.shards import Shard
from keras_dsops.messages import DataError, listing, progress, warn
from keras_dsops.records import column_files, user_cache
from keras_dsops.records.columns import Values
from keras_dsops.records.extraction import ColumnKey, Judge, extract
from keras_dsops.records.kernels.layouts import INT64, UNSET
from keras_dsops.schema.dtypes import is_floating
from keras_dsops.schema.feature import Feature, Origin, origin_of
from keras_dsops.schema.inference import SchemaInference
from keras_dsops.schema.requirements import Requirement
from keras_dsops.schema.schema import features_of

_PART_BYTES = 2**23  # Of records. Another size needs a new version of the column files.


@dataclasses.dataclass(frozen=True)
class Column:
    """How a feature is stored and shown. A record may lack it, but otherwise must meet `requirement`."""

    feature: Feature
    key: ColumnKey
    requirement: Requirement

    @property
    def has_users_default(self) -> bool:
        return self.feature.has_default and origin_of(self.feature.spec) is Origin.USER

    @property
    def fills_unasked(self) -> bool:
        """Whether a record that lacks it looks like one that holds 0."""
        return bool(self.requirement.size) and not (self.key.is_list or self.has_users_default)


@dataclasses.dataclass(frozen=True, eq=False)
class ShardPart:
    """Some records of one shard that belong to the dataset.

    Attributes:
        stored: Consecutive records of its file.
        is_kept: Which of those are in the part.
        read: Gives the values of all of `stored`.
    """

    shard: Shard
    stored: range
    is_kept: np.ndarray
    read: Callable[[ColumnKey], Values]

    @functools.cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.is_kept))

    def values(self, key: ColumnKey) -> Values:
        return self.read(key) if self.size == len(self.stored) else self.read(key).only(self.is_kept)

    def array(self, column: Column) -> np.ndarray:
        return column.feature.as_array(self.values(column.key))

    def place_of(self, row: int) -> str:
        record = self.shard.numbers_in_file(self.stored.start + np.flatnonzero(self.is_kept)[[row]])[0]
        return f"{self.shard.path!r}, record {record}"

    def halves(self) -> list["ShardPart"]:
        is_early = np.cumsum(self.is_kept) <= self.size // 2
        return [dataclasses.replace(self, is_kept=self.is_kept & side) for side in (is_early, ~is_early)]


class Catalog:
    """`given` is the user's `features`. A name that it lacks is inferred. `judges` has one for each key of faults."""

    def __init__(self, shards: Sequence[Shard], inference: SchemaInference, given: Mapping[str, Any]) -> None:
        self.inference, self._given = inference, given
        self._shards = {shard.path: shard for shard in shards}
        self.judges: dict[ColumnKey, Judge] = {}
        self._columns: dict[str, Column] = {}
        self._is_text: dict[ColumnKey, bool] = {}  # For each key that is ready.
        self._in_memory: dict[tuple[str, ColumnKey], column_files.Parts] = {}  # Those that could not be saved.
        self._failure_to_save: OSError | None = None
        self._has_written = False

    def column(self, name: str) -> Column:
        if name not in self._columns and self.inference.derived(name, self._given):
            self._columns[name] = self._length_column(name)
        if name not in self._columns:
            feature = self._feature(name)
            if feature.stored_keys != [name]:
                raise DataError(f"Feature {name!r} is put together from {listing(feature.stored_keys)}. Look those up.")
            stored_kind, _ = self.inference.feature_counts.main_usage(name)
            any_list = Requirement(name, INT64 if stored_kind == UNSET else stored_kind, feature.is_list)
            requirement = dataclasses.replace([*feature.requirements(), any_list][0], optional=True)
            self._columns[name] = Column(feature, ColumnKey(name, feature.is_list, requirement.kind), requirement)
        return self._columns[name]

    def _feature(self, name: str) -> Feature:
        return next(each for each in features_of(self.inference.choose(self._given, [name])) if each.name == name)

    @staticmethod
    def values_key(feature: Feature) -> ColumnKey:
        return ColumnKey(feature.name, feature.is_list, feature.requirements()[0].kind)

    def _length_column(self, name: str) -> Column:
        # Chosen together, so that the source is read as a list even if its own spec is sparse or ragged.
        features = {each.name: each for each in features_of(self.inference.choose(self._given, [name]))}
        derived = features[name]
        source = features[derived.spec.source]
        if derived.spec.kind != "length":
            raise ValueError(
                f"{name!r} exists only in batches. Look up {source.name!r} itself, or {source.name + ':length'!r}."
            )
        key = length_key(source)
        return Column(derived, key, Requirement(key.name, None, key.is_list))

    def counts_key(self, name: str) -> ColumnKey:
        feature_counts = self.inference.feature_counts
        return ColumnKey(
            name, feature_counts.is_list(name) if feature_counts.has(name) else self.column(name).key.is_list, None
        )

    def is_one_float(self, name: str) -> bool:
        if self.inference.feature_counts.main_usage(name)[1].most != 1 or self.inference.feature_counts.is_list(name):
            return False
        feature = self.column(name).feature
        return is_floating(feature.dtype) and not feature.shape

    def is_in_all(self, name: str, shards: Sequence[Shard]) -> bool:
        key = self.counts_key(name)
        return all(part.values(key).counts.all() for shard in shards for part in self.parts(shard, [key]))

    def parts(self, shard: Shard, keys: Collection[ColumnKey]) -> Iterator[ShardPart]:
        """Those that have records. A key that is not among `keys` costs a reading of the files of its own."""
        self.prepare(keys)
        index, mapped = shard.indexed, functools.cache(functools.partial(self._mapped, shard))

        def read(stored: range, key: ColumnKey) -> Values:
            self.prepare([key])
            values = mapped(key)[stored]
            # One string that is not UTF-8 makes the whole column bytes.
            return dataclasses.replace(
                values, strings=values.strings and values.strings._replace(is_text=self._is_text[key])
            )

        for stored in block_ranges(index, _PART_BYTES):
            if (part := _part(shard, stored, functools.partial(read, stored))).size:
                yield part

    def trial_part(self) -> ShardPart:
        """One for finding out what a function looks up, so that all of that can be read in one go."""
        shard = next(shard for shard in self._shards.values() if shard.feature_counts.records)
        index = shard.indexed

        @functools.cache
        def first_frames() -> bytes:
            with contextlib.closing(checked_blocks(index, _PART_BYTES)) as blocks:
                return next(blocks)[1]

        def read(key: ColumnKey) -> Values:
            if parts := self._stored(shard, key):
                return parts[stored]
            return extract(key, first_frames(), index.lengths[stored.start : stored.stop], shard.feature_counts)

        stored = block_ranges(index, _PART_BYTES)[0]
        return ShardPart(shard, stored, np.ones(len(stored), bool), read)

    def prepare(self, keys: Collection[ColumnKey]) -> None:
        """Reads each file once for all of the columns that it has not stored yet."""
        if not (keys := [key for key in dict.fromkeys(keys) if key not in self._is_text]):
            return
        self._has_written = False
        task = "Decoding, to find bad records" if self.judges.keys() & keys else "Reading columns"
        with progress(task, sum(shard.counted_bytes for shard in self._shards.values())) as advance:
            found = indexing.for_each_file(
                lambda path: self._prepare_file(self._shards[path], keys, advance),
                list(self._shards),
                max(indexing.scanning_threads() // len(keys), min(indexing.scanning_threads(), 4)),
            )
        self._is_text |= {key: all(is_text[key] for is_text in found) for key in keys}
        if self._has_written:
            indexes = [shard.indexed for shard in self._shards.values()]
            user_cache.tidy({column_files.location(index, key) for index in indexes for key in self._is_text})
        if self._has_written and self._failure_to_save:
            warn(
                f"Cannot save columns in {user_cache.directory()!r} ({self._failure_to_save}), so they are kept in "
                "memory, and the next run will read them again. Run `keras-dsops cache --clear`, or set "
                "KERAS_DSOPS_CACHE to a writable directory."
            )

    def _prepare_file(
        self, shard: Shard, keys: list[ColumnKey], advance: Callable[[float], None]
    ) -> dict[ColumnKey, bool]:
        stored = {key: _is_text(self._stored(shard, key)) for key in keys}
        if missing := [key for key in keys if stored[key] is None]:
            self._write(shard, missing, advance)
            stored |= {key: _is_text(self._mapped(shard, key)) for key in missing}
        else:
            advance(shard.counted_bytes)
        return {key: bool(is_text) for key, is_text in stored.items()}

    def _write(self, shard: Shard, keys: list[ColumnKey], advance: Callable[[float], None]) -> None:
        self._has_written = True
        try:
            with contextlib.ExitStack() as files:
                adders = {key: files.enter_context(column_files.writing(shard.indexed, key)) for key in keys}
                self._extract(shard, adders, advance)
        except OSError as error:  # If it was the records that could not be read, that fails again here.
            self._keep_in_memory(shard, keys, advance)
            self._failure_to_save = error.with_traceback(None)

    def _keep_in_memory(self, shard: Shard, keys: list[ColumnKey], advance: Callable[[float], None]) -> None:
        parts: dict[ColumnKey, column_files.Parts] = {key: {} for key in keys}
        self._extract(shard, {key: parts[key].__setitem__ for key in keys}, advance)
        self._in_memory |= {(shard.path, key): parts[key] for key in keys}

    def _extract(
        self,
        shard: Shard,
        adders: Mapping[ColumnKey, Callable[[range, Values], None]],
        advance: Callable[[float], None],
    ) -> None:
        index = shard.indexed
        with contextlib.closing(checked_blocks(index, _PART_BYTES)) as blocks:
            for stored, frames in blocks:
                lengths = index.lengths[stored.start : stored.stop]
                for key, add in adders.items():
                    add(stored, extract(key, frames, lengths, shard.feature_counts, self.judges.get(key)))
                advance(len(frames))

    def _stored(self, shard: Shard, key: ColumnKey) -> column_files.Parts | None:
        parts = self._in_memory.get((shard.path, key))
        return column_files.load(shard.indexed, key) if parts is None else parts

    def _mapped(self, shard: Shard, key: ColumnKey) -> column_files.Parts:
        """Users and other processes may empty the cache directory at any time."""
        if (parts := self._stored(shard, key)) is None:
            self._write(shard, [key], lambda _: None)
            parts = self._stored(shard, key)
        if parts is None:
            self._keep_in_memory(shard, [key], lambda _: None)
            parts = self._in_memory[shard.path, key]
        return parts


def length_key(feature: Feature) -> ColumnKey:
    if (rule := feature.list_length) is None or rule.key is None:
        raise ValueError(
            f"The length of feature {feature.name!r} is known only once TFDS has decoded it, so nothing can be planned "
            "by it. Write the dataset again with `write_tfrecords`, and read that copy."
        )
    return ColumnKey(rule.key, feature.is_list, None, rule.measure)


def _part(shard: Shard, stored: range, read: Callable[[ColumnKey], Values]) -> ShardPart:
    is_kept = shard.keeps(stored.start, len(stored))
    return ShardPart(shard, stored, np.ones(len(stored), bool) if is_kept is None else is_kept, read)


def _is_text(parts: column_files.Parts | None) -> bool | None:
    return None if parts is None else all(values.strings and values.strings.is_text for values in parts.values())
