"""The vectorised survey, against protobuf."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops.records import wire
from tests.support.records import example, sequence_example, values_of

KINDS = {None: wire.UNSET, "bytes_list": wire.BYTES, "float_list": wire.FLOAT, "int64_list": wire.INT64}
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
    lengths = np.array([len(payload) for payload in payloads])
    table = wire.tabulate(b"".join(payloads), np.cumsum(lengths) - lengths, lengths)
    found = [None if foreign else {} for foreign in table.foreign]
    for record, column, *row in zip(table.record, table.column, table.kind, table.fewest, table.most, strict=True):
        assert table.keys[column] not in found[record]
        found[record][table.keys[column]] = tuple(row)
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


@settings(max_examples=150)
@given(st.lists(st.lists(records, min_size=1, max_size=2).map(b"".join), min_size=1, max_size=6))
def test_equals_protobuf_even_when_records_are_concatenated(payloads):
    assert tabulated(payloads) == [by_protobuf(payload) for payload in payloads]


@settings(max_examples=300)
@given(records, st.integers(0, 10**6), st.integers(1, 255))
def test_a_mangled_record_is_refused_or_read_as_protobuf_reads_it(payload, position, flip):
    mangled = bytearray(payload or b"x")
    mangled[position % len(mangled)] ^= flip
    neighbour = example({"id": 1})
    before, found, after = tabulated([neighbour, bytes(mangled), neighbour])
    assert before == after == by_protobuf(neighbour)
    if found is not None:
        try:
            assert found == by_protobuf(bytes(mangled))
        except DecodeError:
            # The one thing left to the parser: a varint of more than ten bytes.
            assert any(row[0] == wire.INT64 for row in found.values())


@pytest.mark.parametrize("payload", [b"plain text", bytes(100), b"\x0a\xff\xff\xff\xff\xff\xff", b"\x1a\x00"])
def test_other_bytes_are_foreign(payload):
    assert tabulated([payload]) == [None]


def test_unpacked_lists_and_thousands_of_names():
    unpacked = b"\x0a\x0d\x0a\x0b\x0a\x01a\x12\x06\x1a\x04\x08\x01\x08\x02"
    crowded = example({f"name {number}": number for number in range(3000)})
    assert tabulated([unpacked, crowded]) == [by_protobuf(unpacked), by_protobuf(crowded)]
