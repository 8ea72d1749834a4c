"""The orders of release 0.1.0. Saved positions rely on them, so they never change.

`fixtures/orders-v1.json` is what `python -m tests.support.released_orders` prints with that release's package.
"""

import hashlib
import itertools
import json
import pathlib
import tempfile

import numpy as np
import tensorflow as tf

import keras_dsops
from keras_dsops import Tuning, parsed_tfrecords
from tests.support.records import stored_uncompressed

# Each budget gives several windows. With the default one there is a single window, which has lanes above 1 MiB.
RELEASED_MODES = {
    "indexed": lambda budget: {"tuning": Tuning(memory_budget=budget)},
    "portable": lambda budget: {"tuning": Tuning(memory_budget=budget, reader="portable")},
    "cached": lambda budget: {"tuning": Tuning(memory_budget=budget), "cache": True},
    "streamed": lambda budget: {"tuning": Tuning(memory_budget=budget), "index": False},
}
CASES = {
    "one window": ("mixed", 2**28, {"batch_size": 32}),
    "one small window": ("small", 2**28, {"batch_size": 7}),
    "plain": ("plain", 800_000, {"batch_size": 50}),
    "mixed": ("mixed", 1_000_000, {"batch_size": 33, "remainder": "drop"}),
    "many compressed": ("many", 300_000, {"batch_size": 5}),
    "split": ("mixed", 600_000, {"batch_size": 16, "validation_split": 0.3, "subset": "training"}),
    "unshuffled": (
        "mixed",
        600_000,
        {"batch_size": 100, "validation_split": 0.3, "subset": "validation", "shuffle": False},
    ),
    "batch above the budget": ("plain", 20_000, {"batch_size": 300}),
}
FILES = {
    "small": ([40, 0, 61], [""]),
    "plain": ([1500, 7, 1200], [""]),
    "mixed": ([900, 1100, 3, 800], ["", "GZIP", "ZLIB"]),
    "many": ([30] * 40, ["GZIP"]),
}


def write_files(directory):
    for name, (sizes, compressions) in FILES.items():
        (directory / name).mkdir()
        bounds = [0, *itertools.accumulate(sizes)]
        for shard, numbers in enumerate(itertools.starmap(range, itertools.pairwise(bounds))):
            path = directory / name / f"{shard:02d}"
            with tf.io.TFRecordWriter(str(path)) as writer:
                for number in numbers:
                    writer.write(_record(number))
            if compression := compressions[shard % len(compressions)]:
                path.write_bytes(stored_uncompressed(path.read_bytes(), compression))
    return directory


def _record(number):
    example = tf.train.Example()
    example.features.feature["id"].int64_list.value.append(number)
    example.features.feature["pad"].bytes_list.value.append(b"x" * (number % 13 * 70 + 1))
    return example.SerializeToString(deterministic=True)


def open_case(directory, case, mode, **keywords):
    files, budget, options = CASES[case]
    keywords = RELEASED_MODES[mode](budget) | options | keywords
    dataset = parsed_tfrecords(directory / files, inputs="id", seed=5, **keywords)
    if hasattr(positions := dataset._positions, "take_rules_of"):
        positions.take_rules_of({"data": {}})  # As any position of that release does.
    return dataset


def compressed_mix(directory):
    """`fixtures/compressed-mix-v1.json` is its `describe_order` with release 0.2.0."""
    options = {"inputs": "id", "seed": 5, "batch_size": 16, "tuning": Tuning(memory_budget=300_000)}
    return keras_dsops.mix([parsed_tfrecords(directory / name, **options) for name in ("mixed", "many")], [2, 1])


def digest_of(batches):
    return hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]


def batches_of(dataset):
    return [np.asarray(batch).tolist() for batch in dataset]


def describe_order(dataset):
    """Two epochs, the rest of a later one from its fourth step, and the position that was saved there."""
    position = dataset.get_position() | {"epoch": 7, "step": 3}
    epochs = [batches_of(dataset) for _ in range(2)]
    dataset.set_position(position)
    return {"epochs": digest_of(epochs), "resumed": digest_of(batches_of(dataset)), "position": position}


def describe_service_order(dataset):
    """The same batches in each run, though they arrive in any order."""
    return digest_of([sorted(batches_of(dataset)) for _ in range(2)])


if __name__ == "__main__":
    from keras_dsops.service import local_cluster

    with tempfile.TemporaryDirectory() as name, local_cluster(1, allow_unauthenticated_access=True) as cluster:
        root = write_files(pathlib.Path(name))
        orders = {
            case: {mode: describe_order(open_case(root, case, mode)) for mode in RELEASED_MODES} for case in CASES
        }
        for case in CASES:
            orders[case]["service"] = describe_service_order(open_case(root, case, "indexed", service=cluster))
    lines = [
        f"{json.dumps(f'{case}, {mode}')}: {json.dumps(order)}"
        for case in orders
        for mode, order in orders[case].items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
