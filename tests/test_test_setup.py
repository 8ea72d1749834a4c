"""The tests' own machinery."""

import os

import pytest
import tensorflow as tf

from benchmarks.confined import confinement
from tests.support.paths import ROOT
from tests.support.processes import finish, run_python, start_python
from tests.support.records import example, numbered_row, sequence_example, write
from tests.support.setups import PATHS


def test_the_other_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and not tf.config.list_logical_devices("GPU")


def test_the_gpu_checks_skip_without_a_gpu():
    summary = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", env={"TEST_SETUP": "gpu"}).splitlines()[-1]
    assert "skipped" in summary and "passed" not in summary


def test_a_file_for_another_backend_says_what_to_set():
    process = start_python("-m", "pytest", ROOT / "tests" / PATHS["jax"][0], env={"TEST_SETUP": "tensorflow"})
    assert "needs TEST_SETUP=jax or TEST_SETUP=torch" in process.communicate(timeout=100)[1] and process.returncode


def test_every_path_of_a_set_up_exists():
    assert [path for paths in PATHS.values() for path in paths if not (ROOT / "tests" / path).exists()] == []


def test_the_run_is_confined_where_the_system_allows_it():
    assert confinement() == ()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize("count", [0, 20_000])
def test_the_tests_write_the_files_that_tensorflow_writes(tmp_path, compression, count):
    records = [example(numbered_row(number)) for number in range(count)]
    with tf.io.TFRecordWriter(str(tmp_path / "stock"), compression) as writer:
        for record in records:
            writer.write(record)
    assert write(tmp_path / "ours", records, compression).read_bytes() == (tmp_path / "stock").read_bytes()


def test_the_tests_write_the_messages_that_tensorflow_writes():
    values = {"bytes": b"a", "floats": [0.5, 2.0], "int": -1, "empty": [], "none": None}
    features = {
        "bytes": {"bytes_list": {"value": [b"a"]}},
        "floats": {"float_list": {"value": [0.5, 2.0]}},
        "int": {"int64_list": {"value": [-1]}},
        "empty": {"int64_list": {}},
        "none": {},
    }
    features = {name: tf.train.Feature(**fields) for name, fields in features.items()}
    context = tf.train.Features(feature=features)
    lists = tf.train.FeatureLists(feature_list={"steps": tf.train.FeatureList(feature=features.values())})
    assert tf.train.Example.FromString(example(values)) == tf.train.Example(features=context)
    found = tf.train.SequenceExample.FromString(sequence_example(values, {"steps": values.values()}))
    assert found == tf.train.SequenceExample(context=context, feature_lists=lists)


def test_a_skip_that_nobody_expects_fails_the_run(tmp_path):
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    (tmp_path / "test_each.py").write_text(
        "import pytest\n"
        "def test_expected(): pytest.skip('jax is not installed')\n"
        "def test_called(): pytest.skip('runs with two devices')\n"
        "@pytest.mark.skipif(True, reason='runs with two devices')\n"
        "def test_marked(): pass\n"
    )
    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.support.skips", "--continue-on-collection-errors"]
    output = finish(start_python("-m", "pytest", *options, tmp_path), status=1)
    assert "1 failed, 1 skipped" in output and "2 errors" in output and "expect this skip: runs with two" in output
