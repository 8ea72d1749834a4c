"""Lists whose values say which record they are from, and the way back from rows to records."""

import collections

import numpy as np

from tests.support.records import write_shards

STRIDE = 1000  # No list is longer.
KINDS = ("mask", "length", "segments", "positions", "next", "has_next")
EVERYTHING = {"tokens": "tokens", **{kind: f"tokens:{kind}" for kind in KINDS}}


def tokens_of(number, length):
    return [number * STRIDE + place + 1 for place in range(length)]


def write_lists(directory, lengths, sizes=None, compressions=("",)):
    def row(number):
        tokens = tokens_of(number, int(lengths[number]))
        return {"id": number, "tokens": tokens, "tags": [token % 7 for token in tokens], "y": number % 2}

    return write_shards(directory, sizes or [len(lengths)], compressions, row)


def typical_lengths(count, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(5, 0.8, count).astype(np.int64), 1, 1024)


def rebuilt(batches, lengths):
    """How often each token came, and how many empty lists. It checks every derived name against `lengths`."""
    found, empty = collections.Counter(), 0
    for batch in batches:
        for row in (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)):
            tokens, segments, is_real = row["tokens"], row["segments"], row["segments"] > 0
            assert row["mask"].tolist() == is_real.tolist() == (np.arange(len(tokens)) < row["length"]).tolist()
            assert not any(row[name][~is_real].any() for name in ("tokens", "positions", "next", "has_next"))
            numbers = np.unique(segments[is_real]).tolist()
            assert np.all(np.diff(segments[is_real]) >= 0)
            empty += max(numbers, default=1) - len(numbers)
            for number in numbers:
                piece = {name: values[segments == number] for name, values in row.items() if name != "length"}
                record, places = int(piece["tokens"][0]) // STRIDE, piece["positions"]
                whole = np.array([*tokens_of(record, lengths[record]), 0])
                assert places.tolist() == list(range(places[0], places[0] + len(places)))
                assert piece["tokens"].tolist() == whole[places].tolist()
                assert piece["next"].tolist() == whole[places + 1].tolist()
                assert piece["has_next"].tolist() == (places + 1 < lengths[record]).tolist()
                assert "tags" not in piece or piece["tags"].tolist() == (piece["tokens"] % 7).tolist()
                assert "id" not in piece or set(piece["id"].tolist()) == {record}
                found.update(piece["tokens"].tolist())
    return found, empty


def once_each(lengths, numbers=None):
    """What `rebuilt` gives for an epoch of these records."""
    numbers = range(len(lengths)) if numbers is None else numbers
    tokens = collections.Counter(token for number in numbers for token in tokens_of(number, lengths[number]))
    return tokens, sum(lengths[number] == 0 for number in numbers)
