from tests.support import run_pytest


def test_service():
    assert " passed" in run_pytest("service")
