"""If Keras changes so that the seam breaks, the user gets an error, and never another result."""

import ast
import sys

import keras
import pytest
import tensorflow as tf

from keras_dsops import ClassLabel, distribute, parsed_tfrecords
from keras_dsops.internals import fit, private
from keras_dsops.internals.layers import layers_in_inference_mode
from tests.support.paths import ROOT
from tests.support.records import write_shards

WRITTEN_OUT = {"shuffle": False, "training": False}


@pytest.fixture
def opened(tmp_path):
    files = write_shards(tmp_path, [9])
    options = {"inputs": "x", "label": "y", "batch_size": 4, "augment": lambda batch, _: (batch[0] + 9, batch[1])}
    return lambda **changes: parsed_tfrecords(files, **options | changes)


def model():
    built = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    built.compile(keras.optimizers.SGD(0.0), "mse")
    return built


@pytest.fixture
def afresh():
    """Forgets what has been found out about Keras."""

    def forget():
        for function in (fit.seam_works, fit._methods_by_code, private.private):
            function.cache_clear()

    yield forget
    forget()


def hide_the_methods(patch):
    patch.setattr(fit, "_methods_by_code", dict)


def rename_an_argument_of_the_loop(patch):
    patch.setattr(fit, "_ARGUMENTS_OF_LOOP", {"self", "class_weights"})


def rename_a_variable_of_fit(patch):
    patch.setattr(fit, "_VARIABLES_OF_FIT", {"loop"})


def move_the_adapter(patch):
    patch.delattr(sys.modules["keras.src.trainers.data_adapters.data_adapter"], "DataAdapter")


def stop_taking_adapters(patch):
    patch.setattr(
        sys.modules["keras.src.trainers.data_adapters"], "data_adapter", type("Moved", (), {"DataAdapter": set})
    )


BREAKS = [hide_the_methods, rename_an_argument_of_the_loop, rename_a_variable_of_fit, stop_taking_adapters]


@pytest.mark.parametrize("damage", BREAKS)
def test_a_seam_that_is_broken_at_first_use(opened, afresh, damage):
    expected = model().evaluate(opened(), verbose=0)
    afresh()
    with pytest.MonkeyPatch.context() as patch:
        damage(patch)
        for options in ({}, {"shuffle": False}, {"shuffle": True, "training": True}):
            with pytest.raises(RuntimeError, match="Pass `shuffle` and `training` yourself"):
                opened(**options)
        for options in (
            {"remainder": "pad"},
            {"sample_weight": "y"},
            {"label": "id", "features": {"id": ClassLabel()}},
        ):
            with pytest.raises(RuntimeError, match="need that"):
                opened(**WRITTEN_OUT, **options)
        assert model().evaluate(opened(**WRITTEN_OUT), verbose=0) == pytest.approx(expected)
        with pytest.raises(ValueError, match="which this Keras cannot read"):
            model().evaluate(distribute(opened(**WRITTEN_OUT), tf.distribute.get_strategy()), verbose=0)


def test_an_adapter_that_has_moved(opened, afresh):
    afresh()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="does not show what it reads"):
        move_the_adapter(patch)
        opened()


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("damage", BREAKS[:2])
def test_a_call_that_is_not_found_later(opened, monkeypatch, damage, method):
    dataset = opened(shuffle=False)
    damage(monkeypatch)
    for each in (dataset, dataset.unbatch().batch(2), distribute(dataset, tf.distribute.get_strategy())):
        with pytest.raises(AttributeError, match="this Keras is not supported"):
            getattr(model(), method)(each, verbose=0)


def test_renaming_the_modules_of_keras_changes_nothing(opened, afresh, monkeypatch):
    expected = model().evaluate(opened(**WRITTEN_OUT), verbose=0)
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.") and ("trainer" in name or "epoch_iterator" in name):
            monkeypatch.setattr(module, "__name__", name.replace("train", "teach"))
    afresh()
    assert model().evaluate(opened(), verbose=0) == pytest.approx(expected)


def test_a_private_name_that_is_gone_is_noticed(monkeypatch):
    with pytest.raises(RuntimeError, match=r"has no `layers\.layer:Gone`.*Upgrade"):
        private.private("layers.layer:Gone")
    with pytest.raises(RuntimeError, match=r"has no `Dense\._gone`"):
        private.replace(keras.layers.Dense(1), _gone=True)
    monkeypatch.setattr("keras_dsops.internals.layers._CONTEXT", "renamed")
    with pytest.raises(RuntimeError, match="has no `renamed`"), layers_in_inference_mode():
        pass


def test_no_private_name_is_imported_and_one_function_walks_the_stack():
    walkers = set()
    for path in (ROOT / "keras_dsops").rglob("*.py"):
        tree = ast.parse(path.read_text())
        imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not [each for each in imports if "keras.src" in each]
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        walkers |= {function.name for function in functions if "f_back" in ast.unparse(function)}
    assert walkers == {"keras_calls", "warn"}  # The second only finds the user's line.


def test_a_dataset_can_be_inspected_outside_keras(opened):
    assert not hasattr(opened(), "num_batches") and "schema" in dir(opened())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("index", ["auto", False])
def test_a_plain_fit_warns_of_nothing(opened, index):
    assert len(model().fit(opened(index=index), epochs=2, validation_data=opened(), verbose=0).history["loss"]) == 2
