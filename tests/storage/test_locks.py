"""Writers take turns."""

import os
import threading
import time

import numpy as np
import pytest

from keras_dsops import storage, threads, write_tfrecords
from keras_dsops.storage import locks
from tests.support.datasets import ids_in

ELSEWHERE = f"{'0' * 16}-1-{'0' * 32}.claim"


def test_one_holds_it_at_a_time(tmp_path):
    inside, seen = [], []

    def enter(number):
        with storage.locked(str(tmp_path / "lock")):
            inside.append(number)
            time.sleep(0.002)
            seen.append(inside.copy())
            inside.pop()

    threads.in_parallel(enter, range(24), 8)
    assert sorted(seen) == [[number] for number in range(24)] and not os.listdir(tmp_path)


def test_a_claim_from_another_machine_holds_only_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT_SECONDS", 0.05)
    (tmp_path / ELSEWHERE).write_text("renewed")
    with pytest.raises(TimeoutError, match=ELSEWHERE), storage.locked(str(tmp_path)):
        pass
    monkeypatch.setattr(locks, "LONGEST_WAIT_SECONDS", 60)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    with storage.locked(str(tmp_path)):
        assert not (tmp_path / ELSEWHERE).exists()


def test_a_holder_that_slept_past_its_lease_changes_nothing_more(tmp_path, monkeypatch):
    (path := tmp_path / "a").touch()
    with storage.locked(str(tmp_path / "lock")), monkeypatch.context() as patch:
        later = time.time() + locks.LEASE_SECONDS
        patch.setattr(time, "time", lambda: later)
        with pytest.raises(TimeoutError, match="could not renew"):
            storage.remove(str(path))
    assert path.exists()


def test_a_second_writer_waits_for_a_swap_and_does_not_undo_it(tmp_path, monkeypatch):
    write_tfrecords(target := tmp_path / "a", {"id": np.arange(4)}, num_shards=2)
    move, refusals = storage.move, []

    def second_writer():
        with pytest.raises(FileExistsError) as caught:
            write_tfrecords(target, {"id": np.arange(1)})
        refusals.append(caught.value)

    def move_and_pause(source, destination):
        move(source, destination)
        if destination == f"{target}-00000-of-00002.tfrecord" and not second.ident:
            second.start()
            second.join(0.5)

    second = threading.Thread(target=second_writer)
    monkeypatch.setattr(storage, "move", move_and_pause)
    write_tfrecords(target, {"id": np.arange(10, 16)}, num_shards=2, overwrite=True)
    second.join()
    assert len(refusals) == 1 and ids_in(tmp_path) == list(range(10, 16))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_write_that_ends_during_another_is_seen_by_it(tmp_path, overwrite):
    def rows():
        yield {"id": 1}
        write_tfrecords(tmp_path / "a", {"id": [2, 2]}, num_shards=2)

    if overwrite:
        write_tfrecords(tmp_path / "a", rows(), overwrite=True)
    else:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_tfrecords(tmp_path / "a", rows())
    assert ids_in(tmp_path / "a-*") == ([1] if overwrite else [2, 2])
