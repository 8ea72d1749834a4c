"""Real processes that write to one path at once, or are killed at any moment, on a disk and in object stores."""

import collections
import contextlib
import json
import random
import signal
import statistics
import tempfile

import numpy as np
import pytest

from keras_dsops import write_tfrecords
from keras_dsops.records import naming
from tests.support import shared_store
from tests.support.processes import finish, start_python
from tests.support.records import stored_records
from tests.support.stores import client, new_bucket, running_s3

# A write makes about 200 requests, so a try on moto's S3 takes two seconds. The shared store stands in for the rest.
TRIES = {"disk": 200, "shared store": 200, "s3": 6}
REFUSED = 3

pytestmark = pytest.mark.filterwarnings("ignore:An earlier write")


@pytest.fixture(scope="module", params=TRIES)
def place(request, tmp_path_factory):
    with running_s3() if request.param == "s3" else contextlib.nullcontext(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_OBJECTS", str(tmp_path_factory.mktemp("objects")))
        shared_store.register()
        yield request.param


@pytest.fixture(scope="module")
def run(place):
    launcher = start_python("-m", "tests.programs.writers", *["s3"] * (place == "s3"), stderr=None)

    def run_jobs(*jobs):
        print(json.dumps(jobs), file=launcher.stdin, flush=True)
        return json.loads(launcher.stdout.readline())

    yield run_jobs
    finish(launcher)


@pytest.fixture
def new_target(place, tmp_path):
    """Gives the path `a` in an empty directory."""

    def make():
        if place == "disk":
            return f"{tempfile.mkdtemp(dir=tmp_path)}/a"
        return f"{new_bucket('s3' if place == 's3' else 'objects')}/data/a"

    return make


def seconds_of_a_write(run, new_target):
    """Over an earlier set, and in a writer that has warmed up."""
    job = {"target": new_target(), "first": 0, "shards": 3}
    return statistics.median(run(job)[1] for _ in range(3))


def writer_of(files):
    """The first id of the one whole set that is there."""
    found = [row["id"][0] for path in naming.resolve(files) for row in stored_records(client(path).cat_file(path))]
    assert found == list(range(found[0], found[0] + 12))
    return found[0]


def test_of_two_writers_one_wins_whole(run, place, new_target):
    draw, outcomes = random.Random(0), collections.Counter()
    seconds = seconds_of_a_write(run, new_target)
    for number in range(TRIES[place]):
        if not (overwrite := number % 3 > 0):  # The next two tries overwrite what this one leaves.
            target = new_target()
        firsts = [1000 * number + 100, 1000 * number + 200]
        jobs = [
            {"target": target, "first": firsts[0], "shards": 3, "overwrite": overwrite},
            {"target": target + draw.choice(["", ".tfrecord"]), "first": firsts[1], "shards": draw.choice([2, 3])},
        ]
        jobs[1] |= {"overwrite": overwrite, "pause": draw.uniform(0, seconds) * draw.choice([0, 1])}
        statuses, _ = run(*jobs)
        assert sorted(statuses) == [0, 0 if overwrite else REFUSED]
        winner = firsts.index(writer_of(target.removesuffix("a") + "*"))
        assert statuses[winner] == 0
        outcomes[winner] += 1
    print(outcomes)


def test_a_kill_leaves_one_whole_set(run, place, new_target):
    draw, outcomes = random.Random(0), collections.Counter()
    seconds = seconds_of_a_write(run, new_target)
    while outcomes.total() - outcomes["too late"] < TRIES[place]:
        if outcomes.total() % 5 == 0:  # The other tries overwrite what the one before them leaves.
            target, old = new_target(), 0
            write_tfrecords(target, {"id": np.arange(12)}, num_shards=3)
        new = 100 * (outcomes.total() + 1)
        job = {"target": target, "first": new, "shards": draw.choice([2, 3]), "life": draw.uniform(1e-4, seconds)}
        [status], _ = run(job)
        assert status in (0, -signal.SIGALRM)
        try:
            found = writer_of(f"{target}-*")
        except FileNotFoundError as error:
            found = None
            assert "a.unfinished-write" in str(error)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_tfrecords(target, {"id": np.arange(1)})
        outcomes[{old: "old", None: "in the swap", new: "new"}[found] if status else "too late"] += 1
        seconds *= 1.05 if status else 0.75  # So that the kills span a whole write, however busy the machine is.
        old = old if found is None else found
        assert writer_of(target) == old and (status or found == new)
    print(outcomes)
    assert outcomes["in the swap"] or place == "s3", outcomes
