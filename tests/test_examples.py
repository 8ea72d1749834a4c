import importlib.util
import re

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.support.transformer import assert_learnt

ARGUMENTS = {"tfds_images.py": ["--offline"], "service.py": ["--allow-unauthenticated-access"]}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example_learns(name):
    if (library := name.partition("_")[0]) in ("jax", "torch") and not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    output = run_python(f"examples/{name}", *ARGUMENTS.get(name, ()), fresh=False)
    if name == "packed_transformer.py":
        assert_learnt(output)
    else:
        assert float(re.findall(r"(?:accuracy|classes): ([\d.]+)", output)[-1]) > 0.9
