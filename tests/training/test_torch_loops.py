"""A loader in torch's own tools. Run with TEST_SETUP=torch."""

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from keras_dsops import parsed_tfrecords
from tests.support.processes import finish, free_port, last_json, start_python
from tests.support.records import write_shards


@pytest.fixture
def opened(tmp_path):
    files = write_shards(tmp_path / "data", [30, 11])
    return lambda: parsed_tfrecords(files, inputs="id", batch_size=8, seed=0, format="numpy")


def listed(batches):
    return [batch.tolist() for batch in batches]


def test_a_data_loader_is_exact_or_an_error(opened):
    wrapped, expected = torch.utils.data.DataLoader(opened(), batch_size=None), opened()
    assert len(wrapped) == 6 and [listed(wrapped), listed(wrapped)] == [listed(expected), listed(expected)]
    for start in ("fork", "spawn"):
        with pytest.raises((ValueError, TypeError), match="num_workers=0"):
            list(torch.utils.data.DataLoader(expected, batch_size=None, num_workers=2, multiprocessing_context=start))
    with pytest.raises(ValueError, match="would stack"):
        list(torch.utils.data.DataLoader(expected))


def test_a_stateful_data_loader_resumes(opened):
    first, second = (StatefulDataLoader(opened(), batch_size=None) for _ in range(2))
    batches = iter(first)
    taken = listed([next(batches), next(batches)])
    second.load_state_dict(first.state_dict())
    assert taken + listed(second) == listed(opened())


def test_two_processes_and_a_resumed_lightning_trainer_get_each_record_once(opened, tmp_path):
    loader = opened()
    expected = [batch for _ in range(4) for batch in listed(loader)]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    program = ("-m", "tests.programs.torch_job", tmp_path / "data", tmp_path)
    processes = [start_python(*program, env=job | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        first, second = (last_json(finish(process)) for process in processes)
    finally:
        for process in processes:
            process.kill()
    for loop, steps in (("plain", 12), ("lightning", 24)):
        assert [mine + theirs for mine, theirs in zip(first[loop], second[loop], strict=True)] == expected[:steps]
    # The last batch has one row, so the second process has an empty one.
    assert first["weights"] == second["weights"] and np.isfinite(first["weights"]).all()
    assert "for_rank(rank, world_size)" in first["unshared"] and first["frameworks"] == []
