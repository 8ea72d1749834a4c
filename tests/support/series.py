"""The rows that `Slide` must make of the lists of `tests.support.sequences`, worked out in plain Python."""

from tests.support.sequences import KINDS, STRIDE, tokens_of

SLID = {"id": "id", "tokens": "tokens", "tags": "tags", **{kind: f"tokens:{kind}" for kind in KINDS}}


def starts_in(size, length, stride=1):
    return list(range(0, size - length + 1, stride)) or [0]


def stretch(number, size, start, length):
    """The row of `SLID` that begins at `start` in a record of `size` values."""

    def padded(values):
        return [*values, *[0] * (length - len(values))]

    whole = tokens_of(number, size)
    tokens, following = whole[start : start + length], whole[start + 1 : start + length + 1]
    return {
        "id": number,
        "tokens": padded(tokens),
        "tags": padded([token % 7 for token in tokens]),
        "mask": padded([1] * len(tokens)),
        "length": len(tokens),
        "segments": padded([1] * len(tokens)),
        "positions": padded(range(start, start + len(tokens))),
        "next": padded(following),
        "has_next": padded([1] * len(following)),
    }


def rows_in(batches):
    return [
        {name: values[row].tolist() for name, values in batch.items()}
        for batch in batches
        for row in range(len(batch["id"]))
    ]


def places_of(rows):
    """The record and the start of each."""
    return [(row["id"], max(row["tokens"][0] % STRIDE - 1, 0)) for row in rows]


def checked_places(batches, sizes, length):
    """The same, once each row has been held against the oracle."""
    rows = rows_in(batches)
    for row, (number, start) in zip(rows, places := places_of(rows), strict=True):
        assert row == stretch(number, sizes[number], start, length)
    return places
