"""Whether a model can be scored on a dataset's labels, and how its batches show which of them are padding."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.lists import Lengths
from keras_dsops.internals.real_values import Marks, Padding, Path
from keras_dsops.loader.description import Description, FilesDescription
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.lists import Padded
from keras_dsops.schema.targets import has_chosen_padding

NUMBER_THE_LABELS = "Turn it into class numbers, with `features={label_name: keras_dsops.ClassLabel(), ...}`."
_LABEL, _WEIGHT = 1, 2


def has_own_steps(model: keras.Model, names: Sequence[str] = ("train_step", "test_step", "compute_loss")) -> bool:
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in names)


def needs_every_label(model: keras.Model) -> bool:
    return -1 not in _ignored_classes(model) and not has_own_steps(model, ["train_step", "test_step"])


def _ignored_classes(model: keras.Model) -> set[int]:
    losses = [
        each for each in keras.tree.flatten(model.loss) if isinstance(each, keras.losses.SparseCategoricalCrossentropy)
    ]
    return {loss.get_config()["ignore_class"] for loss in losses} - {None}


def check_labels(model: keras.Model, purpose: str, description: Description, element_spec: Any) -> None:
    _, label, weight = _parts(element_spec)
    if model.loss is not None and not has_own_steps(model):
        if label is None:
            raise ValueError(
                f"`{purpose}` needs labels for its loss, but the dataset has only inputs. Name the feature to "
                "learn, as in `parsed_tfrecords(files, label='species')`; `dataset.schema` lists the features."
            )
        if any(spec.dtype == tf.string for spec in tf.nest.flatten(label) if spec is not None):
            raise ValueError(f"A loss cannot take a label that is a string. {NUMBER_THE_LABELS}")
    if label is not None and weight is None and description.is_padded and description.short_rows != 0:
        raise ValueError(
            'A `map` drops the weights, so the rows that `remainder="pad"` adds would count. Pass them on.'
        )
    for member in description.members if label is not None else ():
        masks = _masks(member, weight)
        for path, feature in _padded(member, _LABEL):
            is_masked = any(_covers(member, each, feature) for each in masks & {path, ()})
            if not (is_masked or has_chosen_padding(feature)) and _has_padding(member, feature):
                raise _padding_error(feature)


def _padding_error(feature: Feature) -> ValueError:
    name = feature.spec.source if feature.is_derived else feature.name
    return ValueError(
        f"The label {feature.name!r} is padded, and the loss would take the padding for real values. Pass "
        f"`sample_weight={name + (':has_next' if feature.is_derived else ':mask')!r}`, or "
        f"`features={{{name!r}: keras_dsops.Padded(value=-1)}}`. To score the padding too, write `Padded(value=0)`."
    )


def refuse_class_weights(description: Description) -> None:
    if padded := [feature.name for member in description.members for _, feature in _padded(member, _LABEL)]:
        raise ValueError(
            f"`class_weight` needs one class a record, but {padded[0]!r} is a list. Make the weights in a `map`."
        )


def marks_for(
    model: keras.Model, element_spec: Any, description: Description | None, has_padding_rows: bool
) -> Marks | None:
    """`None` if each row is one value of weight 1, for which Keras's own means are right."""
    _, label, weight = _parts(element_spec)
    ignored, paddings, masks = _ignored_classes(model), dict[Path, Padding](), set[Path]()
    is_plain = weight is None and not ignored
    for member in description.members if description else ():
        masks |= _masks(member, weight)
        for path, feature in _padded(member, _LABEL):
            is_plain = False
            if has_chosen_padding(feature) and isinstance(value := feature.padding or 0, int | float):
                rank = 3 if (feature.inner if feature.is_derived else feature).has_steps_that_vary else 2
                paddings[path] = Padding(value, rank, value < 0 or math.isnan(value) or value in ignored)
    specs = [spec for spec in tf.nest.flatten(label) if isinstance(spec, tf.TensorSpec)]
    # The model itself may mask a class for each token.
    if not specs or (
        is_plain and not any(spec.dtype.is_integer and spec.shape[1:].num_elements() != 1 for spec in specs)
    ):
        return None
    return Marks(paddings, frozenset(masks), has_padding_rows)


def _parts(element_spec: Any) -> tuple[Any, ...]:
    return (*element_spec, None, None)[:3] if type(element_spec) is tuple else (element_spec, None, None)


def _padded(description: FilesDescription, role: int) -> Iterator[tuple[Path, Feature]]:
    """The parts of `y`, or of the weights, that may end in padding."""
    features, limits = {each.name: each for each in description.features}, description.plan.arranger
    for path, name in description.selectors.paths().items():
        feature = features[name]
        if feature.is_derived:
            is_padded = feature.spec.kind == "next" if role == _LABEL else feature.spec.kind != "length"
        else:
            is_arranged = limits is not None and (limits.packs_records or name in limits.limits)
            is_list = feature.list_length is not None and (feature.shape[0] is None or isinstance(feature.spec, Padded))
            is_padded = is_list or is_arranged
        if path[0] == role and is_padded:
            yield path[1:], feature


def _masks(description: FilesDescription, weight_spec: Any) -> set[Path]:
    """Weights that a `map` has added beside a padded label are a mask too, if they have a value for each step."""
    specs = {path: spec for path, spec in keras.tree.flatten_with_path(weight_spec) if spec is not None}
    own = {path for path, _ in _padded(description, _WEIGHT)}
    has_padded_label = any(_padded(description, _LABEL))
    return {
        path for path, spec in specs.items() if path in own or (has_padded_label and spec.shape[1:].num_elements() != 1)
    }


def _covers(description: FilesDescription, mask: Path, label: Feature) -> bool:
    """A `:next` is padding at a record's last value too, where its other weights are not 0."""
    name = description.selectors.paths().get((_WEIGHT, *mask))
    return not label.is_derived or name is None or name.endswith((":has_next", ":next"))


def _has_padding(description: FilesDescription, feature: Feature) -> bool:
    """Lists that could vary may all be as long as a batch is wide."""
    rule = feature.list_length
    is_counted = rule and rule.key and not feature.has_steps_that_vary and description.arguments.index is not False
    if not is_counted or description.packs_records:
        return True
    width = feature.shape[0]
    lengths = Lengths(description.catalog, FaultLog(None)).lengths(feature, description.reader.shards, width)
    longest = int(lengths.max())
    return int(lengths.min()) < (width or longest + -longest % (getattr(feature.spec, "multiple", None) or 1))
