"""The tests' own machinery."""

import contextlib
import os

import pytest
import tensorflow as tf

from tests.support import relay
from tests.support.processes import run_python


def test_the_other_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and not tf.config.list_logical_devices("GPU")


def test_the_gpu_checks_skip_without_a_gpu():
    summary = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu").splitlines()[-1]
    assert "skipped" in summary and "passed" not in summary


def test_a_relayed_test_reports_its_own_outcome(tmp_path):
    (path := tmp_path / "test_each.py").write_text(
        "import os, pytest\n"
        "def test_passes(): print('noise')\n"
        "def test_fails(): assert 1 + 1 == 3\n"
        "def test_skips(): pytest.skip('not here')\n"
        "def test_aborts(): os._exit(7)\n"
    )
    with contextlib.closing(relay._Process(path, {}, fresh=False)) as process:
        passed, failed, skipped = map(process.run, process.names[:3])
        assert passed == ["passed", ""] and skipped == ["skipped", "Skipped: not here"]
        assert failed[0] == "failed" and "(1 + 1) == 3" in failed[1]
        with pytest.raises(pytest.fail.Exception, match="status 7"):
            process.run("test_aborts")
