"""A test may be skipped only for one of these reasons. Any other skip fails, so that no test drops out unnoticed."""

import pytest

# What a machine may lack.
EXPECTED = {
    "jax is not installed",
    "torch is not installed",
    "KerasHub and KerasRS are installed only beside the oldest Keras",
    "needs Keras 3.16",
    "the corpus of real files is absent",
    "this TensorFlow has no WebP decoder",
    "needs the kernel registry of a CUDA build",
    "TensorFlow finds no GPU; on Linux it needs `pip install 'tensorflow[and-cuda]'`",
    "needs `azurite-blob`, from the npm package `azurite`, on the PATH",
    "cloud clients run only in a network namespace that has nothing but loopback",
    "counts bytes in /proc",
    "counts threads in /proc",
    "there is no device that is always full",
}


def _failed_if_unexpected(report):
    if report.skipped and (reason := report.longrepr[2].removeprefix("Skipped: ")) not in EXPECTED:
        report.outcome, report.longrepr = "failed", f"tests/support/skips.py does not expect this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _failed_if_unexpected((yield))
