"""Single columns, read by the kernels, against the values that were written."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dsops import DataError
from keras_dsops.records.columns import ColumnReader, ColumnSpec
from keras_dsops.records.kernels.layouts import BYTES, FLOAT, INT64
from tests.support.mutation import as_records
from tests.support.records import example

_ints = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**21)
rows = st.fixed_dictionaries(
    {"pair": st.lists(_ints, min_size=2, max_size=2)},
    optional={
        "ints": st.none() | st.lists(_ints, max_size=20),
        "floats": st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=9),
        "strings": st.lists(st.binary(max_size=150), min_size=1, max_size=3),
        "gap": st.none() | st.floats(width=32, allow_nan=False),
    },
)


@given(st.lists(rows, min_size=1, max_size=9))
def test_columns_hold_the_written_values(rows):
    wanted = [ColumnSpec(["pair"], INT64, 2), ColumnSpec(["gap"], FLOAT, 1, {"gap": [-1.5]})]
    wanted += [ColumnSpec(["ints"], INT64), ColumnSpec(["floats"], FLOAT), ColumnSpec(["strings"], BYTES)]
    records = as_records([example(row) for row in rows])
    pair, gap, *lists = ColumnReader(wanted).read(records)
    assert pair.reshape(-1, 2).tolist() == [row["pair"] for row in rows]
    assert gap[0].tolist() == [-1.5 if row.get("gap") is None else row["gap"] for row in rows]
    for name, (values, splits) in zip(("ints", "floats", "strings"), lists, strict=True):
        values = [records.data[a:b].tobytes() for a, b in values] if name == "strings" else values.tolist()
        assert [values[a:b] for a, b in itertools.pairwise(splits)] == [row.get(name) or [] for row in rows]


@pytest.mark.parametrize("row", [{}, {"pair": [1]}, {"pair": [1, 2, 3]}, {"pair": [1.0, 2.0]}])
def test_a_record_that_does_not_fit_is_an_error(row):
    with pytest.raises(DataError, match="does not fit"):
        ColumnReader([ColumnSpec(["pair"], INT64, 2)]).read(as_records([example({"pair": [1, 2]}), example(row)]))
