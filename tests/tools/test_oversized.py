"""Records whose values would take many times their size in memory."""

import pytest

from keras_dsops import Image, parsed_tfrecords, verify
from tests.support import bombs
from tests.support.records import sequence_example, write

MOST_NUMBERS, MOST_STRINGS = 2**25, 2**20


@pytest.mark.parametrize(
    ("make", "count", "what"),
    [
        (bombs.integers, MOST_NUMBERS + 1, "numbers"),
        (bombs.strings, MOST_STRINGS + 1, "strings or steps"),
        (bombs.steps, MOST_STRINGS + 1, "strings or steps"),
    ],
)
def test_the_commands_name_the_record_and_the_limit(tmp_path, command, make, count, what):
    file = write(tmp_path / "a", [make(1), make(count)])
    refusal = f"a', record 1 has {count:,} {what}, and the limit for looking into a record is {count - 1:,}"
    assert refusal in command("stats", file, status=1) and refusal in command("head", file, status=1)
    report = command("inspect", file, "--json")
    assert list(report["features"]) == ["v"] and report["call"] is None and refusal in report["notes"][0]


def test_a_dataset_still_reads_such_a_record(tmp_path):
    [batch] = parsed_tfrecords(write(tmp_path / "a", [bombs.strings(MOST_STRINGS + 1)]), inputs="v")
    assert batch.shape == (1, MOST_STRINGS + 1)


def test_values_that_only_protobuf_would_unpack_are_counted(tmp_path, command):
    named_twice = bombs.integers(MOST_NUMBERS) + bombs.integers(1)
    in_two_runs = bombs.record("v", bombs.field(3, bombs.field(1, b"\1") + bombs.field(1, b"\1" * MOST_NUMBERS)))
    for record in (named_twice, in_two_runs):
        assert "limit for looking into" in command("head", write(tmp_path / "a", [record]), status=1)


def test_one_long_step_does_not_make_a_feature_list_too_large(tmp_path, command):
    file = write(tmp_path / "a", [sequence_example({}, {"v": [[b"a"] * 2000, *[bytes(600)] * 2000]})])
    assert command("stats", file, "--json")["features"]["v"]["lengths"]["100"] == 4000


def test_the_bytes_of_a_record_are_limited(tmp_path, command, monkeypatch):
    monkeypatch.setattr("keras_dsops.records.extraction.MAX_BYTES", 2**21)
    assert "bytes, and the limit" in command("head", write(tmp_path / "a", [{"v": bytes(2**21)}]), status=1)


def test_head_shows_in_a_table_what_is_too_long_for_json(tmp_path, command):
    file = write(tmp_path / "a", [bombs.integers(2**22 + 1)])
    assert "Leave out `--json`" in command("head", file, "--json", status=1)["error"]
    assert "1, 1, ... (4,194,305 in all)" in command("head", file)


def test_verify_limits_only_the_features_that_it_decodes(tmp_path):
    file = write(tmp_path / "a", [bombs.strings(MOST_STRINGS + 1)])
    assert not verify(file, decode=True)
    with pytest.raises(ValueError, match="record 0 has 1,048,577 strings"):
        verify(file, decode={"v": Image(2)})
