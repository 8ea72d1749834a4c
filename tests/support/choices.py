"""Data to choose from, and in plain Python, what each choice must give."""

import collections
import math

import numpy as np

from keras_dsops import Skip, Split, Tensor
from tests.support.records import flipped, write_shards

COUNTRIES = ["NZ", "CH", "Côte d'Ivoire"]


def click(number):
    return {
        "id": number,
        "x": [number / 4, number % 7 / 2],
        "day": number % 30,
        "country": COUNTRIES[number % 7 % 3].encode(),
        "user": b"user %d" % (number * number % 23),
        "y": int(number % 10 == 3),
    }


def is_wanted(number):
    return number % 30 < 20 and COUNTRIES[number % 7 % 3] != "CH"


def where(f):
    return (f["day"] < 20) & (f["country"] != "CH")


def rate_of(number):
    return 2.5 if number % 10 == 3 else 0.4


def sample(f):
    return np.where(f["y"] == 1, 2.5, 0.4)


BY_USER = Split(0.3, by="user")


def assert_at_rates(epochs, rates):
    """`rates` is by id. After each epoch, records of one rate have come equally often, to within one."""
    so_far = collections.Counter()
    assert len({len(epoch) for epoch in epochs}) == 1 and abs(len(epochs[0]) - sum(rates.values())) <= 1
    for number, epoch in enumerate(epochs, 1):
        counts = collections.Counter(epoch)
        so_far += counts
        assert counts.keys() <= rates.keys()
        assert all(math.floor(rate) <= counts[id] <= math.ceil(rate) for id, rate in rates.items())
        for rate in set(rates.values()):
            alike = [so_far[id] for id in rates if rates[id] == rate]
            assert max(alike) - min(alike) <= 1 and abs(sum(alike) - number * rate * len(alike)) <= number


def balanced_rates(classes):
    """From each id's class to its rate."""
    sizes = collections.Counter(classes.values())
    return {id: len(classes) / (len(sizes) * sizes[label]) for id, label in classes.items()}


def assert_mixed(batches, sources, weights):
    """`sources` are the sets of ids. A batch that ends one pass and begins the next may hold them in any order."""
    counts = [collections.Counter() for _ in sources]
    for batch in batches:
        assert all(any(id in source for source in sources) for id in batch)
        for source, weight, so_far in zip(sources, weights, counts, strict=True):
            own = [id for id in batch if id in source]
            assert abs(len(own) - len(batch) * weight / sum(weights)) < 1 + 1e-9
            so_far.update(own)
            assert max(so_far.values(), default=0) - min(so_far[id] for id in source) <= 1


DAMAGED, MISFIT = 0, 63
SOUND = [id for id in range(120) if id not in (DAMAGED, MISFIT)]
CHOICES = {
    "where": {"where": where},
    "sample": {"sample": sample},
    "balanced": {"sample": "balanced"},
    "groups": {"validation_split": BY_USER, "subset": "training"},
    "mix": {},
}


def write_faulty_clicks(directory):
    def faulty_click(number):
        return click(number) | ({"x": [1.0]} if number == MISFIT else {})

    first = min(write_shards(directory, [50, 40, 30], ["", "GZIP"], faulty_click).iterdir())
    first.write_bytes(flipped(first.read_bytes(), 20))
    return directory


def open_choice(choice, open_files, mix, **keywords):
    """`open_files` takes the keywords of `parsed_tfrecords`, and opens the faulty clicks."""
    features = {"id": Tensor("int64", (), "int64_list"), "x": Tensor("float32", (2,), "float_list")}
    options = {"features": features, "label": "y", "batch_size": 24, "seed": 1, "on_error": Skip(2)} | keywords
    if choice == "mix":
        sides = [open_files(where=side, **options) for side in (where, lambda f: ~where(f))]
        return mix(sides, [0.7, 0.3], steps=4)
    return open_files(**options | CHOICES[choice])
