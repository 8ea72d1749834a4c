"""JSON and other text that is nested too deeply."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds

from keras_dsops import Schema, from_tfds, parsed_tfrecords, write_tfrecords
from keras_dsops.layers import ParseExample

DEEP = "[" * 100_000 + "]" * 100_000


def nested_specs(depth):
    spec = '{"type": "Padded", "of": ' * depth + "null" + "}" * depth
    return '{"format": "keras_dsops.Schema", "version": 1, "features": {"a": ' + spec + "}}"


def test_the_limit_is_exact():
    from keras_dsops.storage.text import parse_json

    text = '{"a": [' * 50 + "1" + "]}" * 50
    assert parse_json(text) == json.loads(text) and parse_json(b"7") == 7
    with pytest.raises(ValueError, match="more than 100 levels"):
        parse_json(f"[{text}]")


@pytest.mark.parametrize("text", [DEEP, nested_specs(600)], ids=["lists", "specs"])
def test_a_schema(tmp_path, text):
    write_tfrecords(tmp_path / "train", {"a": np.arange(3)})
    (tmp_path / "_train.schema.json").write_text(text)
    for read in (lambda: Schema.load(tmp_path / "_train.schema.json"), lambda: parsed_tfrecords(tmp_path)):
        with pytest.raises(ValueError, match=r"_train\.schema\.json.*nested more than"):
            read()
    with pytest.raises(ValueError, match="nested more than"):
        ParseExample.from_config({"schema": text})


@pytest.mark.parametrize("opening", ["feature { struct_domain { ", "unknown { field { "])
def test_tf_metadata_text(tmp_path, opening):
    (tmp_path / "deep.pbtxt").write_text(opening * 2000 + "} } " * 2000)
    with pytest.raises(ValueError, match=r"deep\.pbtxt.*TF Metadata schema"):
        Schema.load(tmp_path / "deep.pbtxt")


class NestedJson(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"id": np.int64}))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield 0, {"id": 0}


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
def test_the_files_of_tfds(tmp_path, name):
    NestedJson(data_dir=tmp_path).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    directory = tmp_path / "nested_json" / "1.0.0"
    (directory / name).write_text(DEEP)
    for source in (directory, "nested_json:1.0.0"):
        with pytest.raises(ValueError, match=f"1.0.0/{name}.*nested more than"):
            from_tfds(source, "train", data_dir=tmp_path, download=False)
