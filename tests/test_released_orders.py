import json

import pytest

from tests.released_orders import CASES, MODES, describe_order, open_case, write_files
from tests.support import FIXTURES

RELEASED = json.loads((FIXTURES / "orders-v1.json").read_text())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_orders_and_positions_are_those_of_the_first_release(directory, case, mode):
    assert describe_order(open_case(directory, case, mode)) == RELEASED[f"{case}, {mode}"]
