"""`--skip`: how much of a source may be left out."""

from collections.abc import Iterator

from keras_dsops.converting.base import Input
from keras_dsops.messages import DataError, counted
from keras_dsops.writing.frames import Frames

_FAULTS_SHOWN = 5


def records_within_limit(source: Input, most_skipped: int) -> Iterator[Frames]:
    """Raises as soon as more than `most_skipped` are known to be left out, so that no shard appears."""
    _check(source.left_out, most_skipped)
    for frames in source.records:
        _check(source.left_out, most_skipped)
        yield frames
    _check(source.left_out, most_skipped)


def _check(left_out: list[tuple[str, str]], most_skipped: int) -> None:
    if len(left_out) > most_skipped:
        examples = "".join(f"\n  {path!r}: {cause}." for path, cause in sorted(left_out)[:_FAULTS_SHOWN])
        raise DataError(
            f"At least {counted(len(left_out), 'file')} of the source cannot be used, such as:{examples}\n"
            f"Repair or remove them. To leave out up to N, pass `--skip N`, such as `--skip {len(left_out)}`."
        )
