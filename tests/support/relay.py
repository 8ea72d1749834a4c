"""Runs the tests of a file in a process of their own, and reports each of them as a test of this run.

Some files set up logical devices or a backend, which a process can do only once, or start servers, which need a
network namespace. The other process is pytest too: `python -m tests.support.relay FILE` prints the names of the
file's tests, and then runs whichever it is sent.
"""

import atexit
import contextlib
import importlib
import itertools
import json
import os
import sys
import tempfile

import filelock
import pytest
from _pytest.runner import runtestprotocol

from tests.support.processes import finish, start_python

IS_RELAYED = "TEST_RELAYED"


class _Process:
    def __init__(self, path, env, fresh):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = start_python("-m", __name__, path, env=env | {IS_RELAYED: "1"}, fresh=fresh, stderr=self._log)
        self.names = self._reply()

    @property
    def is_alive(self):
        return self._process.poll() is None

    def run(self, name):
        print(json.dumps(name), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self):
        try:
            line = self._process.stdout.readline()
        except BaseException:  # After a time-out, its next reply would be taken for another test's.
            self._process.kill()
            self._process.wait()
            raise
        if not line:
            status = self._process.wait()
            self._log.seek(0)
            pytest.fail(f"The tests' process ended with status {status}:\n{self._log.read()[-9000:]}", pytrace=False)
        return json.loads(line)

    def close(self):
        with self._log:
            if self.is_alive:
                finish(self._process)


class RelayedFile(pytest.File):
    """`variants` maps a label to a process's environment. A backend is chosen on import, so it needs a fresh one."""

    def __init__(self, *, variants, **keywords):
        super().__init__(**keywords)
        self._variants, self._running = variants, {}

    def collect(self):
        names = self._names()
        if unrun := set(names.values()) - {None, *self._variants}:
            raise self.CollectError(f"Some tests are only for {sorted(unrun)}, which this file is not run with.")
        for label, (name, only_label) in itertools.product(self._variants, names.items()):
            if only_label in (None, label):
                yield _RelayedTest.from_parent(self, name=f"{name}[{label}]" if label else name, label=label, test=name)

    def _names(self):
        """Each with the one variant that it is for, if any. Parallel workers share them, through a file."""
        is_worker = hasattr(self.config, "workerinput")
        directory = self.config._tmp_path_factory.getbasetemp()
        saved = (directory.parent if is_worker else directory) / f"{self.path.parent.name}-{self.path.stem}.json"
        with filelock.FileLock(saved.with_suffix(".lock")):
            if not saved.exists():
                env = next(iter(self._variants.values())) | {"TEST_BACKEND": "tensorflow"}
                with contextlib.closing(_Process(self.path, env, fresh=False)) as process:
                    saved.write_text(json.dumps(process.names))
        return json.loads(saved.read_text())

    def run(self, label, name):
        env = self._variants[label]
        if "TEST_BACKEND" in env and not importlib.util.find_spec(env["TEST_BACKEND"]):
            pytest.skip(f"{env['TEST_BACKEND']} is not installed")
        if label not in self._running or not self._running[label].is_alive:
            self._running[label] = _Process(self.path, env, fresh="TEST_BACKEND" in env)
        return self._running[label].run(name)

    def teardown(self):
        while self._running:
            self._running.popitem()[1].close()


class _RelayedTest(pytest.Item):
    def __init__(self, *, label, test, **keywords):
        super().__init__(**keywords)
        self._label, self._test = label, test

    def runtest(self):
        outcome, text = self.parent.run(self._label, self._test)
        if outcome == "skipped":
            pytest.skip(text.removeprefix("Skipped: "))
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


class _Server:
    """The plugin in the other process."""

    def __init__(self):
        self._requests, self._replies = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
        os.dup2(2, 1)

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Failed("The file could not be imported.")
        tests = {item.nodeid.partition("::")[2]: item for item in session.items}
        marks = {name: test.get_closest_marker("only_with") for name, test in tests.items()}
        print(json.dumps({name: mark and mark.args[0] for name, mark in marks.items()}), file=self._replies, flush=True)
        for line in self._requests:
            test = tests[json.loads(line)]
            # With the module as the next item, only the test's own fixtures are torn down.
            reports = runtestprotocol(test, log=False, nextitem=test.getparent(pytest.Module))
            print(json.dumps(_verdict(reports)), file=self._replies, flush=True)
        session._setupstate.teardown_exact(None)
        atexit._run_exitfuncs()
        os._exit(0)  # Taking thousands of traced functions apart would take seconds.


def _verdict(reports):
    for report in reports:
        if report.failed:
            return "failed", f"{report.longreprtext}\n{report.capstdout[-3000:]}{report.capstderr[-3000:]}"
    return next((("skipped", report.longrepr[2]) for report in reports if report.skipped), ("passed", ""))


if __name__ == "__main__":
    sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", sys.argv[1]], plugins=[_Server()]))
