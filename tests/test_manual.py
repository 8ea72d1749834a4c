import importlib.util
import re

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_python

GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_every_block_runs_with_no_warning(page, tmp_path):
    for library in re.findall(r"^import (jax|torch)$", page.read_text(), re.MULTILINE):
        if not importlib.util.find_spec(library):
            pytest.skip(f"{library} is not installed")
    output = run_python("-m", "tests.programs.page", page, tmp_path, env={"MPLBACKEND": "agg"}, fresh=False)
    assert int(output.split()[-1]) == page.read_text().count("```python")


def test_no_recipe_has_over_ten_lines_or_its_own_tf_data():
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/guides/recipes.md").read_text(), re.MULTILINE | re.DOTALL
    )
    recipes = [block for block in blocks if re.search(r"= (parsed_tfrecords|from_tfds)\(", block)]
    assert len(recipes) > 10 and not any("tf.data" in block or "map_fn" in block for block in recipes)
    assert max(len(list(filter(None, block.splitlines()))) for block in recipes) <= 10


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages, linked = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")], set()
    for page in pages:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = (page.parent / name).resolve() if name else page
            assert target.exists() and (not anchor or anchor in anchors_in(target)), (page.name, name, anchor)
            linked |= {target} if page.name == "README.md" else set()
    assert linked >= {page.resolve() for page in pages[1:]}
