"""The call that `inspect` prints, and its report of splits and other protos."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dsops
from tests.support.models import assert_trains
from tests.support.paths import CORPUS, ROOT, needs_corpus
from tests.support.pictures import encoded
from tests.support.records import write
from tests.support.samples import folder, picture
from tests.support.shapes import drawing


def built(call, **names):
    return eval(call, {"keras": keras, "keras_dsops": keras_dsops, **names})


@needs_corpus
@pytest.mark.parametrize(
    ("name", "flags", "label", "splits"),
    [
        ("penguins", [], "'species'", ["Split-train", "Split-eval"]),
        ("taxi-raw", ["--label", "tips"], "'tips'", ["Split-train"]),
        ("mnist-float", [], "'image_class'", []),
        ("next-page", [], "'label'", []),
        ("iris-scio", [], "['class_name_Iris_setosa', ", ["train", "eval"]),
        ("iris-csv", [], "'label'", ["train", "test"]),
        ("pose-jpeg", [], "'target_pose'", []),
        ("detection-datumaro", [], "'boxes'", ["train", "test", "val"]),
        ("gdmix-sparse", [], "'response'", []),
        ("ml4ir-ranking", [], "'label'", []),
        (
            "tfds-bridge",
            ["--label", "steps/action"],
            "'steps/action'",
            ["bridge_dataset/1.0.0/train", "bridge_dataset/1.0.0/val"],
        ),
    ],
)
def test_the_call_trains_on_the_corpus(command, name, flags, label, splits):
    report = command("inspect", CORPUS / name, "--json", *flags)
    assert f"label={label}" in report["call"] and list(report["splits"]) == splits
    assert len(report["call"].replace(str(CORPUS), "")) < 420
    assert all("shuffle=False" in report["splits"][name]["call"] for name in splits[1:])
    train = built(report["call"])
    assert_trains(train, built(report["splits"][splits[1]]["call"], train=train) if splits[1:] else None)


def serialized(value):
    return tf.io.serialize_tensor(np.float32(value)).numpy()


CASES = {
    "ids, strings and times": (
        lambda n: {"user_id": n, "name": b"n%d" % n, "time": 2**40 + n, "odd": np.nan, "size": n / 2, "label": n % 2},
        "inputs=['size'], label='label')",
    ),
    "other integers": (
        lambda n: {"x": [1.0, n], "y": n % 2 * 2 - 1},
        "{'y': keras_dsops.ClassLabel()}, inputs='x', label='y')",
    ),
    "amounts": (
        lambda n: {"size": n / 2, "target": n % 3 * 4, "target_sign": 1},
        "', inputs=['size'], label='target')",
    ),
    "tokens": (lambda n: {"tokens": [1] * (n + 1), "kind": b"ab"[n % 2 :]}, "'tokens': keras_dsops.Padded(20)}"),
    "tags": (lambda n: {"tokens": [1] * (n + 1), "labels": [1] * (n + 1)}, "sample_weight='labels:mask'"),
    "text": (lambda n: {"text": b"word %d" % n, "label": n % 2}, "TextVectorization"),
    "category": (lambda n: {"city": b"ab"[n % 2 :], "target": n / 2}, "ClassLabel(one_hot=True)"),
    "tensors": (lambda n: {"grid": serialized(np.ones((2, 3))), "target": serialized(n)}, "Tensor('float32', (2, 3))"),
    "gaps in the label": (lambda n: {"a": n / 2, "label": n % 2 if n % 5 else None}, "where=lambda f: f.has('label')"),
    "wide": (lambda n: {f"f{k}": n / 2 for k in range(99)} | {"label": 0}, "if name not in ['label']]"),
    "masks": (lambda n: {key: drawing(n)[key] for key in ("image", "mask")}, "keras_dsops.Mask(like='image')"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_call_trains(tmp_path, command, case):
    make, expected = CASES[case]
    report = command("inspect", write(tmp_path / "a", map(make, range(20))), "--json")
    assert expected in report["call"] and any("is a guess" in note for note in report["notes"])
    assert_trains(built(report["call"]))


def test_a_coordinate_is_no_label(tmp_path, command):
    file = write(tmp_path / "a", [{"x": n / 2, "y": n / 3, "velocity_y": n / 4} for n in range(9)])
    assert "label=" not in (text := command("inspect", file)) and "--label NAME" in text
    assert "label='y'" in command("inspect", file, "--label", "y")
    assert "Did you mean 'velocity_y'" in command("inspect", file, "--label", "velocity", status=1)


def test_splits_share_their_classes(tmp_path, command):
    write(tmp_path / "split=train" / "part-0", [{"x": 0.5, "label": kind} for kind in (b"a", b"b")])
    write(tmp_path / "split=test" / "part-0", [{"x": 0.5, "label": b"b", "new": 1}])
    report = command("inspect", tmp_path, "--json")
    assert [split["records"] for split in report["splits"].values()] == [2, 1] and report["records"] == 3
    assert built(report["splits"]["split=test"]["call"], train=built(report["call"])).column("label").tolist() == [1]
    text = command("inspect", tmp_path)
    assert "split=test: 1 record in 1 file" in text and "type: 'new'" in text
    exec(text[text.index("train = ") :], names := {"keras_dsops": keras_dsops})
    assert names["split_test"].num_records == 1


def test_records_of_another_proto_are_counted(tmp_path, command):
    file = write(tmp_path / "a", [b"\xff\xff"] * 3)
    report = command("inspect", file, "--json", status=1)
    assert (report["records"], report["other_records"], report["call"]) == (3, 3, None)
    assert "3 records in 1 file" in command("inspect", file, status=1)


def test_a_pipe_gets_whole_names_and_no_start_up_lines(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    name = "a/long/name/" * 12
    command = [sys.executable, "-m", "keras_dsops", "inspect", write(tmp_path / "a", [{name: 1}])]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert f"\n{name} " in done.stdout
    photos = folder(tmp_path / "photos", {"a.png": encoded(picture(4, 4), "PNG")})  # Decoding them loads TensorFlow.
    command[3:] = ["convert", photos, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert not re.search(r"tensorflow|absl|\.cc:", done.stderr, re.IGNORECASE)


def test_large_data_with_no_index_is_only_sampled(tmp_path, command, monkeypatch):
    monkeypatch.setattr("keras_dsops.catalog.indexing.is_quick_to_read", lambda files: False)
    monkeypatch.setattr("keras_dsops.catalog.shards.EXACT_COUNT_BYTES", 0)
    file = write(tmp_path / "a", [{"x": [0.5] * 100, "label": n % 2} for n in range(1000)])
    report = command("inspect", file, "--json")
    assert report["records"] is None and 0 < report["records_surveyed"] < 1000
    assert f"From a sample of {report['records_surveyed']}; run `keras-dsops index`" in command("inspect", file)
    command("index", file)
    assert command("inspect", file, "--json")["records"] == 1000
