import json

import pytest

from tests.support.paths import FIXTURES
from tests.support.released_orders import CASES, RELEASED_MODES, describe_order, open_case, write_files

RELEASED = json.loads((FIXTURES / "orders-v1.json").read_text())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("mode", RELEASED_MODES)
@pytest.mark.parametrize("case", CASES)
def test_orders_and_positions_are_those_of_the_first_release(directory, case, mode):
    assert describe_order(open_case(directory, case, mode)) == RELEASED[f"{case}, {mode}"]
