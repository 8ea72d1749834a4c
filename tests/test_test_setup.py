"""The tests' own machinery."""

import contextlib
import os

import pytest
import tensorflow as tf

from tests.support import relay
from tests.support.processes import finish, run_python, start_python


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
        passed, failed, skipped = map(process.run, list(process.names)[:3])
        assert passed == ["passed", ""] and skipped == ["skipped", "Skipped: not here"]
        assert failed[0] == "failed" and "(1 + 1) == 3" in failed[1]
        with pytest.raises(pytest.fail.Exception, match="status 7"):
            process.run("test_aborts")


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
