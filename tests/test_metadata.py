"""TF Metadata schemas."""

import sys

import pytest
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from keras_dsops import Schema, parsed_tfrecords
from tests.support import run_python, write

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
    assert not next(iter(parsed_tfrecords(file, schema, shuffle=False)))["y"][1].numpy().any()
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
