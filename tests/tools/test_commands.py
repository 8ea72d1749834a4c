import pathlib
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console

import keras_dsops
from keras_dsops.tables import TextTable
from tests.support.pictures import encoded
from tests.support.records import example, flipped, frames, write, write_shards
from tests.support.samples import SEQUENCES, picture


@pytest.mark.parametrize(
    "program", [["-m", "keras_dsops"], [str(pathlib.Path(sys.executable).with_name("keras-dsops"))]]
)
def test_help_does_not_import_tensorflow(program):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *program, "--help"], capture_output=True, text=True, check=True
    )
    assert "verify" in done.stdout and "argparse" in done.stderr and "tensorflow" not in done.stderr


def test_inspect_gives_a_call_that_runs(tmp_path, command):
    photo = encoded(picture(4, 6), "PNG")
    write(tmp_path / "it's" / "a", [{"photo": photo, "label": 1, "rare": 1.0}, {"photo": photo, "label": 0}], "GZIP")
    report = command("inspect", tmp_path / "it's", "--json")
    assert (report["records"], report["files"][0]["compression"], report["features"]["rare"]["missing"]) == (
        2,
        "GZIP",
        1,
    )
    [(x, y)] = eval(report["call"], {"keras_dsops": keras_dsops})
    assert x.shape == (2, 4, 6, 3) and sorted(y.numpy()) == [0, 1]
    text = command("inspect", tmp_path / "it's")
    assert "looks like PNG images" in text and report["call"] in text


def test_head(tmp_path, command):
    write(tmp_path / "a", [SEQUENCES[0], {"odd": [b"\xff"], "nan": float("nan")}, {"id": 2}])
    one, two = command("head", tmp_path, "-n", 2, "--json")["records"]
    assert (one["features"], one["feature_lists"]["any"]) == ({"gap": [], "id": [0]}, [["a"], ["b", "c"], []])
    assert two["features"] == {"odd": [{"base64": "/w=="}], "nan": [{"float": "nan"}]}
    assert "['a'], ['b', 'c'], []" in command("head", tmp_path)


def test_head_and_inspect_use_the_stored_schema(tmp_path, command):
    columns = {"exact": np.array([[0.1, 2]]), "large": np.array([2**63], "uint64")}
    keras_dsops.write_tfrecords(tmp_path, columns, float_dtype="float64")
    assert command("head", tmp_path, "--json")["records"][0]["features"] == {"exact": [0.1, 2], "large": [2**63]}
    assert "float64 [2]" in command("head", tmp_path)
    assert command("inspect", tmp_path, "--json")["features"]["exact"]["dtype"] == "float64"


def test_index_and_verify(tmp_path, command):
    write_shards(tmp_path, [3, 4])
    assert command("index", tmp_path, "--beside", "--json")["records"] == 7
    assert "7 records in 2 files" in command("index", tmp_path) and "No damage" in command("verify", tmp_path)
    records = frames(9)
    records[2], records[6] = flipped(records[2], 0), flipped(records[6], 30)
    (tmp_path / "z").write_bytes(b"".join(records)[:-1])
    assert [fault["record"] for fault in command("verify", tmp_path, "--json", status=1)["damage"]] == [2, 6, 8]
    assert "3 faults in 1 of 3 files" in command("verify", tmp_path, status=1)
    assert "record 2" in command("inspect", tmp_path, status=1) and "record 2" in command("index", tmp_path, status=1)
    assert "No TFRecord files match" in command("verify", tmp_path / "absent", "--json", status=1)["error"]


@pytest.mark.parametrize("name", ["inspect", "head", "stats"])
def test_markup_and_escape_codes_stay_text(tmp_path, command, name):
    nasty = "[red]:smile:[/x]\x1b[2J\x9b"
    write(tmp_path / nasty.replace("/", "") / "a", [{nasty: nasty.encode()}])
    text = command(name, tmp_path / "*" / "a")
    assert "[red]:smile:[/x]\\x1b[2J\\x9b" in text and "\x1b" not in text and "\x9b" not in text


def test_head_names_a_record_that_only_tensorflow_can_read(tmp_path, command):
    sound = example({"id": 1})
    path = write(tmp_path / "a", [sound, sound[:1] + b"\x7f" + sound[2:]])
    assert "record 1: protobuf cannot show it" in command("head", path, status=1)
    assert command("verify", path, "--json") == command("verify", write(tmp_path / "a", [sound] * 2), "--json")


def test_a_table_is_aligned_and_folds_in_a_narrow_terminal(capsys):
    table = TextTable(["name", "n", "values"], [("東京", 1000, "one two three four five six"), ("a", 2, "")], ["n"])
    assert repr(table).split("\n") == ["name      n  values", "東京  1,000  one two three four five six", "a         2"]
    Console(width=33).print(table)
    assert capsys.readouterr().out.split("\n")[1:3] == ["東京  1,000  one two three four", " " * 13 + "five six"]


def test_long_text_is_not_cut_within_a_character(tmp_path, command):
    file = write(tmp_path / "a", [{"text": ("東" * 2**19).encode()}])
    assert "'東東東" in command("head", file)
    [commonest] = command("stats", file, "--json")["features"]["text"]["commonest"]
    assert commonest["value"].startswith("東" * 34 + "... (")


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_head_carries_on_after_a_large_record_and_names_faults(tmp_path, command, compression):
    rows = [{"id": 0}, {"id": 1, "large": bytes(2**20)}, {"id": 2}]
    shown = command("head", write(tmp_path / "a", rows, compression), "--json")["records"]
    assert [(each["record"], each["features"]["id"]) for each in shown] == [(0, [0]), (1, [1]), (2, [2])]
    for other_proto in (b"\xff\xff", b"\x08\x01"):
        file = write(tmp_path / "b", [{"id": 0}, other_proto], compression)
        assert command("head", file, "--json", status=1)["error"].count("record 1") == 1
    whole = write(tmp_path / "c", [{"id": 0}, {"id": 1}], compression).read_bytes()
    for damaged in (whole[:-1], flipped(whole, len(whole) - 2)):
        (tmp_path / "c").write_bytes(damaged)
        assert "at byte" in command("head", tmp_path / "c", status=1)
