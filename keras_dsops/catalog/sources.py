"""The files of a data set, with what an index or a sample says of each."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_dsops.catalog import indexing
from keras_dsops.messages import DataError, listing
from keras_dsops.plan.split import Split
from keras_dsops.records import framing, paths, storage
from keras_dsops.records.checksums import FRAME_OVERHEAD
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.index import FileIndex
from keras_dsops.records.watch import Watch
from keras_dsops.schema.features import Tensor
from keras_dsops.schema.inference import Evidence
from keras_dsops.schema.schema import Schema
from keras_dsops.schema.survey import Survey

EXACT_SURVEY_BYTES = 64 * 2**20

_MIN_SAMPLE_BYTES = 2**15


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One file. `survey` and `damage` cover all of it if `is_surveyed`, else its first `surveyed_bytes`.

    It has an `index`, or else a `watch`. `promised` is the number of records that outside metadata gives it.

    Records outside `rows` or `split`, and the `excluded`, are not read. `excluded` and the arguments of the methods
    count sound records only, as an index does. `rows` and `split` count the lost ones too, so that losing a record
    moves no other.
    """

    path: str
    size: int
    survey: Survey
    surveyed_bytes: int
    is_surveyed: bool
    damage: tuple[Damage, ...]
    index: FileIndex | None = None
    promised: int | None = None
    rows: range | None = None
    split: Split | None = None
    excluded: tuple[int, ...] = ()
    watch: Watch | None = None

    def keeps(self, first: int, count: int, lost: int | None = None) -> np.ndarray | None:
        """Which of these records belong to the data set; `None` if that is plainly all.

        For records with no damage between them, `lost` may say how many were lost before. Otherwise `damage` does.
        """
        if not (self.split or self.excluded or self.rows is not None):
            return None
        if lost is None and self.damage and count:
            numbers = self._numbers_in_file(np.arange(first, first + count))
            mask = self._selects(int(numbers[0]), int(numbers[-1] - numbers[0]) + 1)[numbers - numbers[0]]
        else:
            mask = self._selects(first + (lost or 0), count)
        mask[[row - first for row in self.excluded if 0 <= row - first < count]] = False
        return mask

    def _selects(self, first: int, count: int) -> np.ndarray:
        """Which records `split` and `rows` choose. Here `first` and `count` include lost ones."""
        mask = self.split.keeps(os.path.basename(self.path), first, count) if self.split else np.ones(count, bool)
        if self.rows is not None:
            mask[: max(self.rows.start - first, 0)] = mask[max(self.rows.stop - first, 0) :] = False
        return mask

    def _numbers_in_file(self, sound_numbers: np.ndarray) -> np.ndarray:
        sound_before, lost_before = self._gaps
        return sound_numbers + lost_before[np.searchsorted(sound_before, sound_numbers, "right")]

    @functools.cached_property
    def _gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """How many records are sound before each fault, and how many are lost before each and after the last."""
        lost_before = np.cumsum([0, *(fault.lost or 0 for fault in self.damage)])
        return np.array([fault.record for fault in self.damage]) - lost_before[:-1], lost_before

    @property
    def is_renumbered(self) -> bool:
        """Whether release 0.1.0, whose `rows` and `split` did not count lost records, chose other records.

        If the file is not wholly surveyed, this goes by the damage found so far.
        """
        if not self.damage or (self.split is None and self.rows is None):
            return False
        if not self.is_surveyed:
            return True
        count = self.survey.records + self.survey.foreign
        return bool(np.any(self.keeps(0, count) != self.keeps(0, count, lost=0)))

    def kept_of(self, count: int) -> int:
        mask = self.keeps(0, count)
        return count if mask is None else int(mask.sum())


def open_sources(
    files: Sequence[str], indexes: Sequence[FileIndex | None], sample_bytes: int | None = None
) -> list[Source]:
    """Surveys the files that have no index: whole up to 64 MiB in all, else the start of each."""
    if all(indexes):
        return [_indexed(index) for index in indexes if index]
    if sample_bytes is None:
        sample_bytes = sample_bytes_for([stamp.size for stamp in indexing.for_each_file(storage.stamp, files)])
    return indexing.for_each_file(lambda path: _sampled(path, sample_bytes), files)


def sample_bytes_for(sizes: Sequence[int]) -> int:
    """How much of the start of each file to look at."""
    return 2**62 if sum(sizes) <= EXACT_SURVEY_BYTES else max(EXACT_SURVEY_BYTES // len(sizes), _MIN_SAMPLE_BYTES)


def _indexed(index: FileIndex) -> Source:
    survey, size = Survey.from_json(index.contents), int(index.marks["offset"][-1])
    return Source(index.path, index.stamp.size, survey, size, True, index.damage, index)


def _sampled(path: str, sample_bytes: int) -> Source:
    survey, damage, size, is_whole = Survey(), [], 0, True
    watch = Watch(path)
    with contextlib.closing(framing.scan(path, min(sample_bytes, framing.RUN_BYTES), watch)) as items:
        for item in items:
            if isinstance(item, Damage):
                damage.append(item)
            elif size * 2 > sample_bytes:
                is_whole = False
            else:
                survey.add(indexing.survey_run(item))
                size += len(item.data)
            if not is_whole or len(damage) > indexing.MAX_FAULTS_PER_FILE:
                is_whole = False
                break
    return Source(path, watch.size, survey, size, is_whole, tuple(damage), watch=watch)


def record_bytes(sources: Sequence[Source]) -> int:
    """The mean size of a record."""
    records = sum(source.survey.records + source.survey.foreign for source in sources)
    return max(sum(source.surveyed_bytes for source in sources) // max(records, 1), FRAME_OVERHEAD)


def describe_files(sources: Sequence[Source]) -> str:
    return listing([source.path for source in sources], 1)


def schema_path(path: str) -> str:
    directory, name = os.path.split(paths.set_name(path))
    return os.path.join(directory, f"_{name}.schema.json")


def gather_evidence(sources: Sequence[Source], stored: Schema | None = None) -> Evidence:
    def first_bytes(key: str) -> tuple[bytes, str]:
        for source in sources:
            if source.survey.main_usage(key)[1].filled and (found := _first_bytes(source.path, key)):
                return found
        raise DataError(f"Feature {key!r} has no bytes in {describe_files(sources)}.")

    return Evidence(
        Survey.total(source.survey for source in sources),
        all(source.is_surveyed for source in sources),
        _stored_schema(sources) if stored is None else stored,
        stored is not None,
        first_bytes,
        describe_files(sources),
    )


def _first_bytes(path: str, key: str) -> tuple[bytes, str] | None:
    for run in framing.scan(path, _MIN_SAMPLE_BYTES):
        for number, payload in enumerate(run.payloads(), run.first + run.lost) if isinstance(run, Run) else ():
            with contextlib.suppress(DecodeError):
                example = tf.train.SequenceExample.FromString(payload)
                for feature in (*example.feature_lists.feature_list[key].feature, example.context.feature[key]):
                    if feature.bytes_list.value:
                        return feature.bytes_list.value[0], f"{path!r}, record {number}"
    return None


def _stored_schema(sources: Sequence[Source]) -> Schema:
    """Joins the schemas that `write_tfrecords` left beside the files."""
    versions: dict[str, list[Any]] = {}
    for path in dict.fromkeys(schema_path(source.path) for source in sources):
        for name, feature in Schema.load(path).items() if tf.io.gfile.exists(path) else ():
            if feature not in versions.setdefault(name, []):
                versions[name].append(feature)
    for name, features in versions.items():
        if len(features) > 1 and any(isinstance(feature, Tensor) for feature in features):
            features[:] = [_widest(name, features)]
    # Plain specs that disagree are left to inference.
    return Schema({name: features[0] for name, features in versions.items() if len(features) == 1})


def _widest(name: str, features: list[Any]) -> Tensor:
    """One spec for sets that differ only in having gaps, or in their first size."""
    tensors = [feature for feature in features if isinstance(feature, Tensor)]
    if len(tensors) == len(features) and len({(f.dtype, f.encoding, len(f.shape), f.shape[1:]) for f in tensors}) == 1:
        shape = tensors[0].shape if len({f.shape for f in tensors}) == 1 else (None, *tensors[0].shape[1:])
        default = next((f.default_value for f in tensors if f.default_value is not None), None)
        return dataclasses.replace(tensors[0], shape=shape, default_value=default)
    raise DataError(f"Feature {name!r} was written as {features[0]} and as {features[1]}. Read those files apart.")
