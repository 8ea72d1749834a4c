"""The counts of features, against protobuf and TensorFlow."""

import math

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops.records import wire
from keras_dsops.records.feature_counts import Usage
from keras_dsops.records.kernels.layouts import BYTES, FLOAT, FOREIGN, INT64, MALFORMED, UNSET
from tests.support.mutation import as_records, entry, field, fuzz
from tests.support.records import example, sequence_example, values_of

KINDS = {None: UNSET, "bytes_list": BYTES, "float_list": FLOAT, "int64_list": INT64}
int_lists = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=40)
values = (
    st.none() | int_lists | st.lists(st.floats(width=32), max_size=40) | st.lists(st.binary(max_size=200), max_size=3)
)
names = st.sampled_from(["a", "b", "a-long-name/1", "a-long-name/2"]) | st.text(max_size=150)
contexts = st.dictionaries(names, values, max_size=5)
records = st.builds(example, contexts) | st.builds(
    sequence_example, contexts, st.dictionaries(names, st.lists(int_lists, max_size=3), max_size=2)
)


def tabulated(payloads):
    table = wire.tabulate(as_records(payloads))
    keys = {column: key for key, column in table.columns.items()}
    found = [None if verdict == FOREIGN else {} for verdict in table.verdicts]
    for record, column, *row in zip(table.record, table.column, table.kind, table.fewest, table.most, strict=True):
        assert keys[column] not in found[record]
        found[record][keys[column]] = tuple(row)
    return found


def by_protobuf(payload):
    proto = tf.train.SequenceExample.FromString(payload)
    steps = {(name, False): [value] for name, value in proto.context.feature.items()}
    steps |= {(name, True): list(value.feature) for name, value in proto.feature_lists.feature_list.items()}
    rows = {}
    for key, parts in steps.items():
        counts = [len(values_of(part)) for part in parts] or [0]
        rows[key] = (max((KINDS[part.WhichOneof("kind")] for part in parts), default=0), min(counts), max(counts))
    return rows


with_kinds = st.builds(example, st.dictionaries(names, int_lists, max_size=5))


@settings(max_examples=150)
@given(st.lists(records | st.builds(bytes.__add__, records, with_kinds), min_size=1, max_size=6))
def test_equals_protobuf_even_when_records_are_concatenated(payloads):
    assert tabulated(payloads) == [by_protobuf(payload) for payload in payloads]


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_survey_adds_up_over_runs(runs):
    feature_counter, lengths = wire.FeatureCounter(), [length for run in runs for length in run]
    for run in runs:
        feature_counter.add(as_records([example({"a": [1] * length}) for length in run]))
    filled = [length for length in lengths if length]
    usage = Usage(len(lengths), len(filled), min(filled, default=2**62), max(lengths), math.gcd(*filled))
    assert feature_counter.feature_counts().features == {("a", False): {INT64: usage}}


def test_the_verdict_on_mutated_records_is_tensorflows():
    outcomes = fuzz(seed=0, count=4000)
    assert min(outcomes["read"], outcomes["refused"]) > 1000 and outcomes["would lose values"] < 20


def test_similar_names_stay_apart():
    row = {"featurep_lag20_1": 1, "feature0_lag00_q": 2.0, "": 3, "\0": 4, "\0\0": 5.0}
    assert tabulated([example(row)] * 2) == [by_protobuf(example(row))] * 2


@pytest.mark.parametrize("value", [field(3, field(1, b"\1") * 2), field(3, field(1, b"\1")) * 2])
def test_a_list_of_which_tensorflow_would_read_only_a_part_is_malformed(value):
    assert tabulated([field(1, entry(b"a", value))]) == [{("a", False): (MALFORMED, 0, 0)}]


@pytest.mark.parametrize("payload", [b"plain text", bytes(100), b"\x0a\xff\xff\xff\xff\xff\xff", b"\x1a\x00"])
def test_other_bytes_are_foreign(payload):
    assert tabulated([payload]) == [None]


def test_unpacked_lists_and_thousands_of_names():
    unpacked = b"\x0a\x0d\x0a\x0b\x0a\x01a\x12\x06\x1a\x04\x08\x01\x08\x02"
    crowded = example({f"name {number}": number for number in range(3000)} | {"long" * 5000: 1})
    assert tabulated([unpacked, crowded]) == [by_protobuf(unpacked), by_protobuf(crowded)]


@pytest.mark.parametrize(
    "value", [field(3, field(1, b"\1") + field(1, b"")), field(3, field(1, b"\1")) + field(3, b"")]
)
def test_further_runs_and_lists_with_no_values_do_no_harm(value):
    assert tabulated([field(1, entry(b"a", value))]) == [{("a", False): (INT64, 1, 1)}]
