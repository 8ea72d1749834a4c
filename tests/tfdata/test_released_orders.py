import json

import pytest

from keras_dsops import Tuning, mix, parsed_tfrecords, threads
from keras_dsops.plan import hashing
from tests.support.paths import FIXTURES
from tests.support.released_orders import (
    CASES,
    RELEASED_MODES,
    batches_of,
    compressed_mix,
    describe_order,
    digest_of,
    open_case,
    write_files,
)

RELEASED = json.loads((FIXTURES / "orders-v1.json").read_text())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("mode", RELEASED_MODES)
@pytest.mark.parametrize("case", CASES)
def test_orders_and_positions_are_those_of_the_first_release(directory, case, mode):
    assert describe_order(open_case(directory, case, mode)) == RELEASED[f"{case}, {mode}"]


@pytest.mark.parametrize("case", ["mixed", "split"])
def test_a_streamed_position_of_the_first_release_resumes_only_without_an_index(directory, case):
    dataset, released = open_case(directory, case, "streamed"), RELEASED[f"{case}, streamed"]
    with pytest.raises(ValueError, match=r"saved while the files were streamed.*Pass `index=False`"):
        open_case(directory, case, "indexed").set_position(released["position"])
    dataset.set_position(released["position"])
    assert digest_of(batches_of(dataset)) == released["resumed"]


@pytest.mark.parametrize("mode", ["indexed", "streamed"])
@pytest.mark.parametrize("case", ["one window", "unshuffled"])
def test_many_cores_give_the_same_orders(directory, monkeypatch, case, mode):
    monkeypatch.setattr(threads, "cores", lambda: 10)
    monkeypatch.setattr(hashing, "_RECORDS_A_THREAD", 10)
    assert describe_order(open_case(directory, case, mode)) == RELEASED[f"{case}, {mode}"]


@pytest.mark.parametrize("format", ["tf", "numpy"])
def test_a_position_of_the_first_release_switches_compressed_files_to_its_order(directory, format):
    files, budget, options = CASES["many compressed"]
    options = {"inputs": "id", "seed": 5, "tuning": Tuning(memory_budget=budget), "format": format, **options}
    dataset, released = parsed_tfrecords(directory / files, **options), RELEASED["many compressed, indexed"]
    new = dataset.get_position() | {"epoch": 7, "step": 3}
    for position, is_released in ((released["position"], True), (new, False)):
        dataset.set_position(position)
        assert dataset.get_position() == position
        assert (digest_of(batches_of(dataset)) == released["resumed"]) == is_released


def test_so_does_a_position_of_a_mix(directory):
    released = json.loads((FIXTURES / "compressed-mix-v1.json").read_text())
    mixed = compressed_mix(directory)
    mixed.set_position(released["position"])
    assert digest_of(batches_of(mixed)) == released["resumed"]


def test_each_source_of_a_mix_keeps_its_own_order(directory):
    def sources():
        return [parsed_tfrecords(directory / name, inputs="id", seed=5, format="numpy") for name in ("mixed", "many")]

    old, new = sources()
    old._positions.take_rules_of({"data": {}})
    mixed, resumed = mix([old, new], [1, 1]), mix(sources(), [1, 1])
    resumed.set_position(mixed.get_position())
    assert batches_of(resumed) == batches_of(mixed) != batches_of(mix(sources(), [1, 1]))
