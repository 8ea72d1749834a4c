"""Builds a dataset that has a `record_transform`. Only the function itself can say which features are to be read."""

import dataclasses
from collections.abc import Sequence

from keras_dsops.catalog.lists import names_of_lists
from keras_dsops.catalog.shards import Shard, digest
from keras_dsops.loader.arguments import Arguments, Selectors, names_in
from keras_dsops.loader.building import Builder, checked_inference, new_rules
from keras_dsops.loader.description import FilesDescription
from keras_dsops.loader.record_transform import RecordTransform, UnreadFeatures
from keras_dsops.messages import listing
from keras_dsops.schema.belongings import check_pictures
from keras_dsops.schema.pictures import leaders_in
from keras_dsops.schema.returned import Returned
from keras_dsops.schema.schema import Schema, canonical
from keras_dsops.schema.targets import check_packed_labels


class TransformingBuilder:
    """Stands in for a `Builder`. `kind` is the front end's own subclass of `RecordTransform`.

    The function may look up other features in training than outside it, so each has a `Builder` of its own.
    """

    def __init__(self, shards: Sequence[Shard], stored: Schema | None, kind: type[RecordTransform]) -> None:
        self._shards, self._stored, self._kind, self._rules = shards, stored, kind, new_rules()
        self._found: dict[str, tuple[Builder, RecordTransform]] = {}

    def description(self, arguments: Arguments) -> FilesDescription:
        key = repr((arguments.is_training, arguments.inputs, arguments.label, arguments.cache))
        if key not in self._found:
            self._found[key] = self._tried_out(arguments)
        builder, transform = self._found[key]
        if arguments.is_packed:
            _check_packed(transform)
        stored = builder.description(arguments)
        _check_made_pictures(transform, stored)
        return dataclasses.replace(
            stored,
            remake=self.description,
            features_fact=digest([canonical(stored.schema), vars(transform.selectors)]),
            selectors=transform.selectors,
            record_transform=transform,
        )

    def _tried_out(self, arguments: Arguments) -> tuple[Builder, RecordTransform]:
        """Calls the function on the features that it has asked for so far, until it asks for no more."""
        inference, builder = checked_inference(arguments, self._shards, self._stored), None
        _check_by(arguments, inference.available())
        names, guesses, sources = set[str](), set[str](), {name: name for name in arguments.targets}
        while True:
            reads = _reads(arguments, names | guesses, sources)
            if names:
                unsampled = dataclasses.replace(arguments, sample=None)
                builder = Builder(unsampled, self._shards, self._stored, reads, self._rules)
            try:
                transform = self._kind(arguments, inference, builder.trial(arguments) if builder else None)
            except UnreadFeatures as unread:
                names, guesses = names | unread.names, set(unread.guesses)
                continue
            if builder is None:
                raise ValueError("`record_transform` looks up no feature of its record, as in `record['image']`.")
            names, guesses, sources = names | transform.looked_up, set(), sources | transform.passed_on
            if _reads(arguments, names, sources) == reads:
                return builder, transform


def _reads(arguments: Arguments, names: set[str], sources: dict[str, str]) -> Selectors:
    """The stored features. One that is returned as a label or weight, or has the name of one, counts as that.

    So nothing is filled in for it, and `sample="balanced"` can go by it.
    """
    inputs = {name: name for name in sorted(names)}
    targets = {sources[name]: sources[name] for name in arguments.targets if sources[name] in names}
    if isinstance(arguments.label, str) and sources[arguments.label] in names:
        return Selectors(inputs, sources[arguments.label], targets)
    return Selectors(inputs, targets or None)


def _check_by(arguments: Arguments, available: Sequence[str]) -> None:
    given = arguments.features or ()
    for name in (each for each in names_of_lists(arguments.batching) if each not in available and each not in given):
        raise ValueError(
            f"`by` must name a stored feature, since batches are planned before `record_transform` runs. {name!r} is "
            f"none of {listing(available)}."
        )


def _check_made_pictures(transform: RecordTransform, stored: FilesDescription) -> None:
    """A label that the function makes, and that has the axes of a picture, may come from any image that it gets."""
    arguments = stored.arguments
    targets = (each for each in transform.returned if each.name in arguments.targets)
    if any(isinstance(each.spec, Returned) and len(each.shape) > 1 for each in targets):
        for image in leaders_in(stored.features):
            check_pictures(stored.features, [image.name], arguments.is_training, stored.catalog.inference)


def _check_packed(transform: RecordTransform) -> None:
    check_packed_labels(transform.returned, names_in(transform.selectors.label, "label"))
    made = (each for each in transform.returned if not (each.is_derived or each.name in transform.passed_on))
    if names := [each.name for each in made if transform.shape_in_record(each)[:1] not in ((), (None,))]:
        raise ValueError(
            f"`Pack` has no place for {listing(names)}, which `record_transform` returns in a fixed shape. Return "
            "lists that are as long as `by`, and single values."
        )
