"""Keeps a conversion from mixing two versions of its source."""

from collections.abc import Iterable, Iterator, Sequence

from keras_dsops import storage
from keras_dsops.catalog.indexing import for_each_file
from keras_dsops.messages import DataError
from keras_dsops.writing.frames import Frames


class Snapshot:
    """The state of some files. It is taken before anything is read from them."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files, self._stamps = files, _stamps_of(files)

    def guarding(self, records: Iterable[Frames]) -> Iterator[Frames]:
        """Raises at their end if a file has changed, which is before any new shard appears."""
        try:
            yield from records
        except (OSError, ValueError):
            self._check()  # A change may look like damage.
            raise
        self._check()

    def _check(self) -> None:
        for path, before, now in zip(self._files, self._stamps, _stamps_of(self._files), strict=True):
            if now != before:
                raise DataError(
                    f"{path!r} changed while it was converted, so nothing was written. Convert it again once it is "
                    "finished."
                )


@storage.listing_once()
def _stamps_of(files: Sequence[str]) -> list[storage.Stamp | None]:
    def stamp(path: str) -> storage.Stamp | None:
        try:
            return storage.stamp(path)
        except OSError:  # Reading it gives the cause.
            return None

    storage.forget()
    storage.look_up(files)
    return for_each_file(stamp, files)
