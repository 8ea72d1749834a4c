"""The one place where a source is chosen."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_dsops import storage
from keras_dsops.catalog import indexing
from keras_dsops.catalog.shards import Shard
from keras_dsops.loader.indexed import IndexedSource
from keras_dsops.loader.streamed import StreamedSource
from keras_dsops.messages import check_choice, warn
from keras_dsops.ops import service_probe
from keras_dsops.options import Service, Skip, Tuning, window_bytes
from keras_dsops.records.index import FileIndex
from keras_dsops.schema.inference import Assumptions
from keras_dsops.tfdata.base import Selection, Source
from keras_dsops.tfdata.cached import CachedSource
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.portable import PortableSource
from keras_dsops.tfdata.service import ServiceSource, small_enough_to_share


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    """The arguments of `parsed_tfrecords` that choose it. `reads_columns` is whether any looks values up."""

    index: bool | str
    cache: bool | storage.Path
    service: Service | None
    tuning: Tuning
    skip: Skip | None
    reads_columns: bool

    def __post_init__(self) -> None:
        check_choice("index", self.index, ("auto", True, False))
        if not isinstance(self.cache, bool) and not (
            isinstance(self.cache, str | os.PathLike) and storage.is_local(os.fspath(self.cache))
        ):
            shown = storage.normalise(self.cache) if isinstance(self.cache, str) else self.cache
            raise ValueError(f"`cache` must be True, False or a local directory. Received: {shown!r}")
        if self.cache is not False and self.service is not None:
            raise ValueError("With a `cache` there is no work left for a `service`. Pass only one of them.")
        if self.tuning.parser == "compiled" and (self.service or self.tuning.reader == "portable"):
            raise ValueError(
                'A `service` and the portable reader use only TensorFlow\'s ops. Leave out `Tuning(parser="compiled")`.'
            )
        if self.index is False and self._needs_index:
            raise ValueError(
                '`where`, `sample`, `Split(by=)`, `batching`, `cache`, `service` and `Tuning(reader="portable")` need '
                "an index. Leave out `index=False`."
            )

    @property
    def _needs_index(self) -> bool:
        return self.reads_columns or self.cache is not False or self._reads_with_tensorflow

    @property
    def _reads_with_tensorflow(self) -> bool:
        return self.service is not None or self.tuning.reader == "portable"

    def indexes(self, files: Sequence[str], build: bool | str) -> list[FileIndex | None]:
        """`build` is what `index="auto"` means when nothing needs an index."""
        if self._reads_with_tensorflow:
            _check_for_tensorflow(files)
        if self.service:  # Before indexing, so that a wrong address fails soon.
            service_probe.wait_for_workers(service_probe.split_address(self.service.address)[1], self.service.timeout)
        if self.index is False:
            return indexing.without_indexes(files)
        return indexing.find_indexes(files, True if self.index is True or self._needs_index else build)

    def source(
        self, shards: Sequence[Shard], parser: Parser, assumptions: Assumptions, selection: Selection
    ) -> Source[Any]:
        size = window_bytes(self.tuning)
        if not all(shard.index for shard in shards):
            return StreamedSource(shards, size, parser, self.skip, assumptions, self.index is not False)
        reader = PortableSource if self.tuning.reader == "portable" else IndexedSource
        if self.service:
            return ServiceSource(reader(shards, small_enough_to_share(size, shards)), self.service)
        if self.cache is not False:
            return CachedSource(reader(shards, size), parser, self.tuning, self.cache, selection)
        return reader(shards, size)


def _check_for_tensorflow(files: Sequence[str]) -> None:
    urls, schemes = [path for path in files if not storage.is_local(path)], tf.io.gfile.get_registered_schemes()
    if unknown := [url for url in urls if storage.scheme_of(url) not in schemes]:
        raise ValueError(
            f"A `service`'s workers and the portable reader have only TensorFlow's file systems, which cannot read "
            f"{unknown[0]!r}. Copy or mount the files where the workers see them, or read them in this process."
        )
    if urls:
        warn(
            "TensorFlow's own file systems fetch far more than each read asks for, so an epoch may download these "
            "files many times over. A `service` and the portable reader have no others: give them a local copy."
        )
