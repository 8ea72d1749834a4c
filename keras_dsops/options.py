"""Small, self-validating option sets for `parsed_tfrecords`."""

import dataclasses
import numbers

from keras_dsops import threads
from keras_dsops.messages import check_choice, check_int, check_seconds

MAX_THREADS = 4096
MAX_FOLDS = 10**6
MAX_WIDTH = 2**26


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """Resource limits. Of these, only `memory_budget` and `deterministic` affect the order.

    Args:
        memory_budget: Bytes for records held for shuffling. A larger budget mixes more at a time.
        cycle_length: How many reads run at once. Default: half of the cores, but 4 to 16.
        num_parallel_calls: How many chunks of batches are parsed or decoded at once. Default: the cores, up to 64.
        intra_op_parallelism: The most threads that one op in the pipeline may use.
        deterministic: `False` lets a batch overtake a slower one.
        reader: `"fast"`, or `"portable"` to read indexed files with TensorFlow's ops alone.
        parser: `"tensorflow"`, or `"compiled"` to decode numbers with faster code of our own. The batches are equal.
    """

    memory_budget: int = 256 * 2**20
    cycle_length: int | None = None
    num_parallel_calls: int | None = None
    intra_op_parallelism: int | None = None
    deterministic: bool = True
    reader: str = "fast"
    parser: str = "tensorflow"

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory_budget", check_int("memory_budget", self.memory_budget, 1024, 2**40))
        for name in ("cycle_length", "num_parallel_calls"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1, MAX_THREADS)
        if self.intra_op_parallelism is not None:
            check_int("intra_op_parallelism", self.intra_op_parallelism, 0, MAX_THREADS)
        check_choice("deterministic", self.deterministic, (True, False))
        check_choice("reader", self.reader, ("fast", "portable"))
        check_choice("parser", self.parser, ("tensorflow", "compiled"))


def window_bytes(tuning: Tuning) -> int:
    """One window is served while the next is read; the rest is for parsing and slack."""
    return tuning.memory_budget // 4


def readers(tuning: Tuning) -> int:
    return tuning.cycle_length or min(max(threads.cores() // 2, 4), 16)


def parallel_calls(tuning: Tuning) -> int:
    return tuning.num_parallel_calls or threads.cores()


@dataclasses.dataclass(frozen=True)
class Skip:
    """For `on_error`: leave out damaged and ill-fitting records, and say which.

    Args:
        max_records: The most records that may be left out of an epoch. One more is an error.
    """

    max_records: int

    def __post_init__(self) -> None:
        check_int("max_records", self.max_records, 0, 2**62)


@dataclasses.dataclass(frozen=True)
class Split:
    """For `validation_split`: a fraction or a fold, of records or of groups.

    >>> train, validation = parsed_tfrecords(files, validation_split=Split(0.2, by="user"), subset="both")

    Args:
        fraction: The share that is set aside for validation.
        fold: In its place, `(k, n)` sets aside fold `k` of `n`, counted from 0.
        by: A feature with one value a record. A record's side then depends on that value alone, so a group is never
            on both sides, whatever the files' names or sharding.
    """

    fraction: float | None = None
    _: dataclasses.KW_ONLY
    fold: tuple[int, int] | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        if (self.fraction is None) == (self.fold is None):
            raise ValueError("`Split` needs either a fraction or a fold, as in `Split(0.2)` or `Split(fold=(0, 5))`.")
        if self.fold is None:
            if not (isinstance(self.fraction, numbers.Real) and 1e-6 <= float(self.fraction) <= 1 - 1e-6):
                raise ValueError(f"A `validation_split` must be between 0 and 1. Received: {self.fraction!r}")
        elif isinstance(self.fold, tuple | list) and len(self.fold) == 2:
            folds = check_int("fold[1]", self.fold[1], 2, MAX_FOLDS)
            object.__setattr__(self, "fold", (check_int("fold[0]", self.fold[0], 0, folds - 1), folds))
        else:
            raise TypeError(f"`fold` must be a pair, as in `(0, 5)` for the first of five. Received: {self.fold!r}")
        if not isinstance(self.by, str | None):
            raise TypeError(f"`by` must be the name of one feature. Received: {self.by!r}")


@dataclasses.dataclass(frozen=True)
class Service:
    """For `service`: a tf.data service, and what to do when it fails.

    Args:
        address: The dispatcher, as `"grpc://host:port"`.
        on_failure: If the service is gone in mid-run: `"local"` carries on in this process; `"raise"` fails.
        timeout: Seconds to wait for a dispatcher that has a worker, at the start and after a fault.
        stall_timeout: Seconds without a batch, from workers that answer, after which their work is redone.
        max_outstanding_requests: How many batches may be asked for at once. Default: one a worker.
        compression: `"SNAPPY"` trades CPU time on both sides for network traffic.
    """

    address: str
    _: dataclasses.KW_ONLY
    on_failure: str = "local"
    timeout: float = 20.0
    stall_timeout: float = 60.0
    max_outstanding_requests: int | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        check_choice("on_failure", self.on_failure, ("local", "raise"))
        check_seconds("timeout", self.timeout)
        check_seconds("stall_timeout", self.stall_timeout)
        if self.max_outstanding_requests is not None:
            check_int("max_outstanding_requests", self.max_outstanding_requests, 1)
        check_choice("compression", self.compression, (None, "SNAPPY"))
