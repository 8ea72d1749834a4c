"""TFRecord files. Their records are copied as they are, whatever they hold."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_dsops.catalog import indexing
from keras_dsops.catalog.evidence import stored_schema
from keras_dsops.converting.base import Input
from keras_dsops.converting.changes import Snapshot
from keras_dsops.messages import DataError
from keras_dsops.records import framing, naming
from keras_dsops.records.checksums import FRAME_OVERHEAD
from keras_dsops.writing.frames import Frames


def tfrecord_input(entries: Sequence[str], most_skipped: int) -> Input:
    files, left_out = naming.resolve(entries), list[tuple[str, str]]()
    snapshot = Snapshot(files)
    schema, indexes = stored_schema(files), indexing.find_indexes(files, False)

    def records() -> Iterator[Frames]:
        lost = 0
        for item in (item for path in files for item in framing.scan(path)):
            if isinstance(item, framing.Run):
                yield Frames(item.data.copy(), np.cumsum(item.lengths + FRAME_OVERHEAD))
            elif item.lost is None:
                raise DataError(str(item))
            elif (lost := lost + item.lost) > most_skipped:
                raise DataError(f"{item} To leave out up to N damaged records, pass `--skip N`.")
            else:
                left_out.append((item.path, f"record {item.record}: {item.cause}"))

    estimate = sum(len(index.lengths) for index in indexes if index) if all(indexes) else None
    return Input(files, snapshot.guarding(records()), None, lambda: schema, left_out, estimate)
