"""TF Metadata schemas."""

import sys

import pytest
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from keras_dsops import Schema, infer_schema, parsed_tfrecords
from tests.support.datasets import first
from tests.support.paths import CORPUS, needs_corpus
from tests.support.processes import run_python
from tests.support.records import sequence_example, write

UNUSED = [
    "deprecated: true",
    'validation_derived_source { deriver_name: "sum" }',
    *(f"lifecycle_stage: {s}" for s in ("DEPRECATED", "PLANNED", "ALPHA", "DEBUG_ONLY", "DISABLED")),
    "lifecycle_stage: VALIDATION_DERIVED",
]


def load(tmp_path, text):
    (tmp_path / "schema.pbtxt").write_text(text)
    return Schema.load(tmp_path / "schema.pbtxt")


@pytest.mark.parametrize("mark", UNUSED)
def test_unused_features_are_left_out(tmp_path, mark):
    text = f"""
        feature {{ name: "kept" type: INT lifecycle_stage: BETA }}
        feature {{ name: "unused" type: INT {mark} }}
        feature {{ name: "##SEQUENCE##" type: STRUCT struct_domain {{
            feature {{ name: "steps" type: INT deprecated: false }}
            feature {{ name: "unused_steps" type: INT {mark} }}
        }} }}
    """
    (tmp_path / "schema.pb").write_bytes(text_format.Parse(text, schema_pb2.Schema()).SerializeToString())
    assert list(load(tmp_path, text)) == list(Schema.load(tmp_path / "schema.pb")) == ["kept", "steps"]


@pytest.mark.parametrize(("count", "value"), [("max: 1", 7), ("min: 2 max: 2", [7, 8]), ("", 7)])
def test_an_optional_feature_is_filled_unless_it_is_the_label(tmp_path, count, value):
    schema = load(
        tmp_path, f'feature {{ name: "x" type: INT }} feature {{ name: "y" type: INT value_count {{ {count} }} }}'
    )
    file = write(tmp_path / "a", [{"x": 1, "y": value}, {"x": 2}])
    assert not next(iter(parsed_tfrecords(file, schema, shuffle=False, missing=0)))["y"][1].numpy().any()
    with pytest.raises(ValueError, match=r"a', record 1 .*'y'.*missing"):
        parsed_tfrecords(file, schema, label="y")


def test_the_library_is_imported_only_for_such_a_schema(tmp_path):
    load(tmp_path, 'feature { name: "x" type: INT }').save(tmp_path / "schema.json")
    script = """
import sys, keras_dsops
for path in sys.argv[1:]:
    keras_dsops.Schema.load(path)
    print("tensorflow_metadata" in sys.modules)
"""
    assert run_python("-c", script, tmp_path / "schema.json", tmp_path / "schema.pbtxt").split() == ["False", "True"]


@pytest.mark.parametrize("error", ["ImportError", "Exception"])
def test_a_library_that_cannot_be_imported(tmp_path, monkeypatch, error):
    (tmp_path / "tensorflow_metadata.py").write_text(f"raise {error}('gencode 6, runtime 5')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("tensorflow_metadata")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"gencode 6.*tensorflow-metadata<1\.18"):
        load(tmp_path, 'feature { name: "x" type: INT }')


METADATA = """
feature { name: "id" type: INT presence { min_fraction: 1.0 min_count: 1 } shape { dim { size: 1 } } }
feature { name: "grid" type: FLOAT presence { min_fraction: 1.0 } shape { dim { size: 2 } dim { size: 1 } } }
feature { name: "city" type: BYTES value_count { min: 1 max: 1 } presence { min_count: 1 } domain: "city" }
feature { name: "tags" type: INT value_count { min: 1 } }
feature { name: "old" type: INT lifecycle_stage: DEPRECATED }
feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "steps" type: INT } } }
string_domain { name: "city" value: "Zürich" }
"""


def test_tf_metadata_schemas(tmp_path):
    (tmp_path / "schema.pbtxt").write_text(METADATA, "utf-8-sig", newline="\r\n")
    (tmp_path / "schema.pb").write_bytes(text_format.Parse(METADATA, schema_pb2.Schema()).SerializeToString())
    schema = Schema.load(tmp_path / "schema.pbtxt")
    assert schema == Schema.load(tmp_path / "schema.pb")
    file = write(tmp_path / "a", [sequence_example({"id": 1, "grid": [1.0, 2.0], "tags": [3, 4]}, {"steps": [5]})])
    assert first(file, schema) == {"id": [1], "grid": [[[1], [2]]], "city": [b""], "tags": [[3, 4]], "steps": [[[5]]]}
    (tmp_path / "bad.pbtxt").write_text("feature {")
    with pytest.raises(ValueError, match=r"bad\.pbtxt.*not a TF Metadata schema"):
        Schema.load(tmp_path / "bad.pbtxt")


@needs_corpus
def test_a_real_tf_metadata_schema():
    train = CORPUS / "iris-scio" / "train"
    assert first(train, Schema.load(train / "_inferred_schema.pb")) == first(train, infer_schema(train))


def test_a_feature_with_no_usable_type_is_not_lost(tmp_path):
    text = 'feature { name: "x" type: INT } feature { name: "odd" %s }'
    for kind in ("", "type: STRUCT"):
        with pytest.raises(ValueError, match=r"schema\.pbtxt.*'odd'.*deprecated: true"):
            load(tmp_path, text % kind)
    assert list(load(tmp_path, text % "deprecated: true")) == ["x"]


def test_a_feature_list_does_not_replace_a_context_feature(tmp_path):
    text = """
        feature { name: "a" type: INT %s }
        feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "a" type: INT %s } } }
    """
    with pytest.raises(ValueError, match=r"schema\.pbtxt.*both a context feature and a feature list named 'a'"):
        load(tmp_path, text % ("", ""))
    file = write(tmp_path / "a", [sequence_example({"a": 1}, {"a": [2, 3]})])
    assert first(file, load(tmp_path, text % ("deprecated: true", ""))) == {"a": [[[2], [3]]]}
    assert first(file, load(tmp_path, text % ("", "deprecated: true"))) == {"a": [[1]]}
