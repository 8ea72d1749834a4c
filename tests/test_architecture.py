"""The rules of docs/internals.md."""

import ast
import functools
import graphlib
import re

from tests.support.paths import ROOT
from tests.support.processes import run_python


def test_private_modules_and_raw_ops_are_used_in_one_place():
    for path in (ROOT / "keras_dsops").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert path.parent.name == "internals" or not any(
            m.startswith(("tensorflow.python", "keras.src")) for m in modules
        )
        assert path.parent.name == "ops" or not any(getattr(node, "attr", "") == "raw_ops" for node in nodes), path


def test_importing_changes_no_global_state():
    script = """
import logging, os, random, signal, threading, warnings, keras, numpy, tensorflow
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    listeners = handlers, list(warnings.filters), list(logging.root.handlers)
    return dict(os.environ), random.getstate(), threading.active_count(), listeners
before = state()
import keras_dsops
cpu = tensorflow.config.list_physical_devices("CPU")[0]
tensorflow.config.set_logical_device_configuration(cpu, [tensorflow.config.LogicalDeviceConfiguration()] * 2)
print(state() == before)
"""
    assert run_python("-c", script) == "True\n"


# A package imports only from those before it.
PACKAGES = [
    *("messages", "json_text", "tables", "threads", "options", "internals", "kernels", "storage", "records", "ops"),
    *("features", "schema", "plan", "catalog", "decode", "cache", "batches", "sources", "passes", "keras_support"),
    *("showing", "dataset", "distribution", "resuming", "callbacks", "service", "tfds", "writing", "converting"),
    *("stats", "suggesting", "layers", "serving", "cli", "__main__"),
]


@functools.cache
def modules():
    """The syntax tree of each module, by its name within the package."""
    paths = (ROOT / "keras_dsops").rglob("*.py")
    names = {".".join(path.relative_to(ROOT / "keras_dsops").with_suffix("").parts): path for path in paths}
    return {name.removesuffix(".__init__"): ast.parse(path.read_text()) for name, path in names.items()}


def imports_of(tree):
    """Each `from` import as a dotted name, also those inside functions."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}


def own_imports(tree):
    names = [name.removeprefix("keras_dsops.") for name in imports_of(tree) if name.startswith("keras_dsops.")]
    return {name if name in modules() else name.rpartition(".")[0] for name in names}


def test_imports_go_one_way_with_no_cycle():
    graph = {name: own_imports(tree) for name, tree in modules().items() if name != "__init__"}
    assert {name.partition(".")[0] for name in graph} == set(PACKAGES)
    for name, imported in graph.items():
        rank = PACKAGES.index(name.partition(".")[0])
        assert all(PACKAGES.index(other.partition(".")[0]) <= rank for other in imported), name
    graphlib.TopologicalSorter(graph).prepare()


def test_the_manual_lists_the_packages_in_that_order():
    table = (ROOT / "docs" / "internals.md").read_text().partition("## Words")[0]
    assert re.findall(r"^\| `(\w+)", table, re.MULTILINE) == PACKAGES[:-1]


def test_no_other_package_knows_which_source_is_in_use():
    for name, tree in modules().items():
        used = {other for other in own_imports(tree) if other.startswith("sources.")}
        assert name.startswith("sources") or used <= {"sources.base", "sources.choice"}, name
        assert name.startswith(("passes", "dataset")) or "passes.recipe" not in own_imports(tree), name
        assert not name.startswith("plan") or "tensorflow" not in ast.unparse(tree), name


def test_test_files_import_shared_code_only_from_support_modules():
    for path in (ROOT / "tests").rglob("*.py"):
        shared = [name for name in imports_of(ast.parse(path.read_text())) if name.startswith("tests.")]
        assert all(name.startswith("tests.support.") for name in shared), path
