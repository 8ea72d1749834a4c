"""A dataset that reaches Keras in a job of several JAX or torch processes, and has not been through `distribute`."""

from collections.abc import Sequence

import keras

from keras_dsops.catalog.shards import FACTS_OF_RECORDS, digest
from keras_dsops.keras_support.workers import Workers, processes_under
from keras_dsops.passes.positions import Positions

DISTRIBUTE = "Pass `keras_dsops.distribute(dataset, distribution)` in its place."


def is_sharded_by_keras() -> bool:
    """Whether every process is to read the same batches, of which Keras then keeps its rows."""
    distribution = keras.distribution.distribution()
    return distribution is not None and distribution.num_processes > 1 and distribution.auto_shard_dataset


def agree_on_order(workers: Workers, positions: Positions) -> None:
    """All take the chief's seed, unless one was given, and its place."""
    cursor = positions.cursor
    facts = positions.facts | {"seed": cursor.seed if cursor.is_seeded else None}
    workers.agree(facts, "Give all the same data and arguments.")
    own = [cursor.seed, *cursor.leader.next_start()]
    if (chiefs := workers.exchange(own)[0]) != own:
        cursor.seek(*chiefs)
    cursor.is_agreed = True


def check_processes(purpose: str, positions: Positions, calls: Sequence[str], length: int) -> None:
    """Makes each record come once among all processes, or raises. Users may give each process files of its own."""
    distribution = keras.distribution.distribution()
    workers = processes_under(distribution)
    if workers.is_alone or not (purpose == "fit" or is_sharded_by_keras()):
        return
    records = digest([positions.facts[name] for name in FACTS_OF_RECORDS])
    rows = workers.number if distribution is None else distribution.data_shard_id
    all_records, all_rows, lengths = map(set, zip(*workers.exchange([records, rows, length]), strict=True))
    if is_sharded_by_keras() or len(all_rows) == 1 or ("shard" in calls and len(all_records) == 1):
        if cause := "`shuffle`" if "shuffle" in calls else positions.cause_of_unfixed_order:
            raise ValueError(
                f"With {cause}, each process would get other batches, and records would be lost. {DISTRIBUTE}"
            )
        agree_on_order(workers, positions)
    elif len(all_records) < len(all_rows) and "filter" not in calls:
        raise ValueError(f"Several processes would each train on all of these records. {DISTRIBUTE}")
    if len(lengths) > 1:
        raise ValueError(
            f"The processes have {min(lengths):,} to {max(lengths):,} batches, so some would wait for ever. Give each "
            "all of the files, and pass `keras_dsops.distribute(dataset, distribution)`."
        )
