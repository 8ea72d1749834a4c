"""`to` on a real GPU. In any other run, torch's CPU stands in for it."""

import pytest

from keras_dsops import parsed_tfrecords
from tests.support.records import write_shards
from tests.support.setups import SETUP


def test_batches_that_are_held_keep_their_values_while_the_device_is_busy(tmp_path):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    device = "cuda" if SETUP == "gpu" else "cpu"
    files = write_shards(tmp_path, [200], make=lambda n: {"id": n, "wide": [float(n)] * 5000})
    loader = parsed_tfrecords(files, inputs="wide", label="id", batch_size=4, shuffle=False, format="numpy")
    busy, means, held = torch.ones(300, 300, device=device), [], []
    for x, y in loader.to(device):
        busy = busy @ busy / 300  # The mean is queued behind this, while later copies run.
        means.append(x.mean(1))
        held.append(y)
    assert held[0].device.type == device
    assert torch.cat(means).round().tolist() == torch.cat(held).tolist() == list(range(200))
