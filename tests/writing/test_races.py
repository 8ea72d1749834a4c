"""Real processes that write to one path at once, or are killed at any moment, on a disk and on S3."""

import collections
import json
import random
import signal

import numpy as np
import pytest

from keras_dsops import write_tfrecords
from keras_dsops.records import naming
from tests.support.processes import finish, start_python
from tests.support.records import stored_records
from tests.support.stores import client, new_bucket, running_s3

TRIES = 200
REFUSED = 3

pytestmark = [pytest.mark.filterwarnings("ignore:An earlier write"), pytest.mark.timeout(20 * TRIES + 300)]


@pytest.fixture(scope="module")
def run():
    with running_s3():
        launcher = start_python("-m", "tests.programs.writers", stderr=None)

        def run_jobs(*jobs):
            print(json.dumps(jobs), file=launcher.stdin, flush=True)
            return json.loads(launcher.stdout.readline())

        yield run_jobs
        finish(launcher)


@pytest.fixture(params=["disk", "s3"])
def root(request, run, tmp_path):
    return new_bucket("s3") if request.param == "s3" else str(tmp_path)


def writer_of(files):
    """The first id of the one whole set that is there."""
    found = [row["id"][0] for path in naming.resolve(files) for row in stored_records(client(path).cat_file(path))]
    assert found == list(range(found[0], found[0] + 12))
    return found[0]


def test_of_two_writers_one_wins_whole(run, root):
    draw, outcomes = random.Random(0), collections.Counter()
    _, seconds = run({"target": f"{root}/trial/a", "first": 0, "shards": 3})
    for number in range(TRIES):
        target, overwrite = f"{root}/{number}/a", number % 3 > 0
        if overwrite:
            write_tfrecords(target, {"id": np.arange(12)}, num_shards=3)
        jobs = [
            {"target": target, "first": 100, "shards": 3, "overwrite": overwrite},
            {"target": target + draw.choice(["", ".tfrecord"]), "first": 200, "shards": draw.choice([2, 3])},
        ]
        jobs[1] |= {"overwrite": overwrite, "pause": draw.uniform(0, seconds) * draw.choice([0, 1])}
        statuses, _ = run(*jobs)
        assert sorted(statuses) == [0, 0 if overwrite else REFUSED]
        winner = writer_of(f"{root}/{number}/*")
        assert winner in (100, 200) and statuses[winner // 100 - 1] == 0
        outcomes[winner] += 1
    print(outcomes)


def test_a_kill_leaves_one_whole_set(run, root):
    draw, outcomes = random.Random(0), collections.Counter()
    _, seconds = [run({"target": f"{root}/trial/a", "first": 0, "shards": 3}) for _ in range(2)][-1]
    while outcomes.total() - outcomes["too late"] < TRIES:
        target = f"{root}/{outcomes.total()}/a"
        write_tfrecords(target, {"id": np.arange(12)}, num_shards=3)
        job = {"target": target, "first": 100, "shards": draw.choice([2, 3]), "life": draw.uniform(1e-4, seconds)}
        [status], _ = run(job)
        assert status in (0, -signal.SIGALRM)
        try:
            before = writer_of(f"{target}-*")
        except FileNotFoundError as error:
            before = None
            assert "a.unfinished-write" in str(error)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_tfrecords(target, {"id": np.arange(1)})
        assert writer_of(target) == (before or 0) and (status or before == 100)
        outcomes[{0: "old", None: "in the swap", 100: "new"}[before] if status else "too late"] += 1
    print(outcomes)
