"""A pandas index that holds data is written, by whichever way it arrives."""

import pandas
import pyarrow
import pytest

from keras_dsops import write_tfrecords
from tests.support.records import stored_records

DAY = 86_400 * 10**6
FORMS = {
    "frame": lambda frame: frame,
    "chunks": lambda frame: (frame.iloc[:2], frame.iloc[2:]),
    "series": lambda frame: dict(frame.items()),
    "one series": lambda frame: frame.clicks,
    "arrow": pyarrow.Table.from_pandas,
    "batches": lambda frame: pyarrow.Table.from_pandas(frame).to_batches(2),
    "tables": lambda frame: map(pyarrow.Table.from_pandas, (frame.iloc[:2], frame.iloc[2:])),
}
in_every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def stored_columns(directory, data):
    records = stored_records(*write_tfrecords(directory, data))
    return {name: [record[name][0] for record in records] for name in records[0]}


def clicks(index):
    return pandas.DataFrame({"clicks": [1, 2, 3]}, index)


@in_every_form
def test_an_index_is_written_unless_it_is_row_numbers(tmp_path, form):
    cases = [
        (pandas.Index([7, 9, 8], name="user"), {"user": [7, 9, 8]}),
        (pandas.RangeIndex(30, 0, -10, name="step"), {"step": [30, 20, 10]}),
        (
            pandas.MultiIndex.from_arrays([list("aab"), [5, 6, 5]], names=["city", None]),
            {"city": [b"a", b"a", b"b"], "level_1": [5, 6, 5]},
        ),
        (pandas.date_range("1970-01-02", periods=3, tz="UTC"), {"index": [DAY, 2 * DAY, 3 * DAY]}),
        (pandas.Index(list("xyz")), {"index": [b"x", b"y", b"z"]}),
        (pandas.Index([1, 2, 3], name="clicks"), {}),
        (pandas.RangeIndex(1, 4, name="clicks"), {}),
        (pandas.Index([7, 9, 8]), {}),
        (None, {}),
    ]
    for number, (index, expected) in enumerate(cases):
        assert stored_columns(tmp_path / str(number), form(clicks(index))) == {"clicks": [1, 2, 3], **expected}


@in_every_form
@pytest.mark.parametrize("index", [pandas.Index([1, 2, 9], name="clicks"), pandas.RangeIndex(3, name="clicks")])
def test_an_index_with_a_columns_name_but_other_values_is_refused(tmp_path, form, index):
    with pytest.raises(ValueError, match=r"index .* 'clicks'.*rename_axis"):
        write_tfrecords(tmp_path, form(clicks(index)))


def test_series_whose_indexes_differ_are_not_joined_by_position(tmp_path):
    series = clicks(pandas.Index([7, 9, 8], name="user")).clicks
    with pytest.raises(ValueError, match=r"index .* 'user'"):
        write_tfrecords(tmp_path, {"a": series, "b": series.sort_index()})
    assert stored_columns(tmp_path, {"a": series, "user": [7, 9, 8]}) == {"a": [1, 2, 3], "user": [7, 9, 8]}


def test_a_series_of_dicts_keeps_its_index(tmp_path):
    series = pandas.Series([{"x": 1}, {"x": 2}], name="a")
    assert stored_columns(tmp_path / "records", series) == {"x": [1, 2]}
    assert stored_columns(tmp_path / "indexed", series.rename_axis("id")) == {"a/x": [1, 2], "id": [0, 1]}


def test_a_frame_is_no_column(tmp_path):
    with pytest.raises(TypeError, match="'a' is a whole table"):
        write_tfrecords(tmp_path, {"a": clicks(None)})


def test_an_index_whose_metadata_is_gone(tmp_path):
    table = pyarrow.Table.from_pandas(clicks(list("xyz"))).replace_schema_metadata()
    assert stored_columns(tmp_path, table) == {"clicks": [1, 2, 3], "index": [b"x", b"y", b"z"]}


def test_a_range_that_no_longer_fits_the_rows_is_refused(tmp_path):
    table = pyarrow.Table.from_pandas(clicks(pandas.RangeIndex(3, name="step")))
    with pytest.raises(ValueError, match=r"'step' only as range\(0, 3\).*replace_schema_metadata"):
        write_tfrecords(tmp_path, table[1:])
    assert not list(tmp_path.iterdir())
    assert stored_columns(tmp_path, table[1:].replace_schema_metadata()) == {"clicks": [2, 3]}
