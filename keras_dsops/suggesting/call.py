"""A call of `parsed_tfrecords` as it is being put together."""

import dataclasses
import re
from typing import Any

from keras_dsops.schema.inference import Evidence
from keras_dsops.stats.summary import Summary

_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "index", "idx", "path", "filename", "url"}


class Code(str):
    """Python code. Any other string is quoted."""

    def __repr__(self) -> str:
        return str(self)


def code(name: str, *arguments: Any, **keywords: Any) -> Code:
    """A call of a public name, without the keywords that are `None`."""
    named = (f"{keyword}={value!r}" for keyword, value in keywords.items() if value is not None)
    return Code(f"keras_dsops.{name}({', '.join([*map(repr, arguments), *named])})")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def is_id(name: str) -> bool:
    return not _ID_WORDS.isdisjoint(words_in(name)[-1:])


@dataclasses.dataclass
class Call:
    """What is known of the data, and the arguments so far.

    Attributes:
        files: The first argument.
        evidence: Says which features are missing, and in the whole data if that is surveyed.
        sample: The values of the features that nothing has used yet.
        is_whole: Whether the sample is all of the data.
        is_alone: Whether there is no other split, which might hold longer lists.
        numbers_classes: Whether classes get their numbers from this data, which other data must then share.
        notes: What is guessed or left out, for the user.
    """

    files: str | list[str]
    evidence: Evidence
    sample: dict[str, Summary]
    is_whole: bool
    is_alone: bool
    features: dict[str, Code] = dataclasses.field(default_factory=dict)
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    numbers_classes: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)

    def has_gaps(self, name: str) -> bool:
        return self.evidence.survey.missing(name) > 0

    def varies(self, name: str) -> bool:
        """Whether it is read as a list of any length."""
        survey, summary = self.evidence.survey, self.sample[name]
        usage = survey.main_usage(name)[1]
        is_optional_list = self.has_gaps(name) and not summary.is_scalar
        return survey.is_list(name) or usage.fewest < usage.most or summary.lengths.varies or is_optional_list

    def varies_twice(self, name: str) -> bool:
        """Whether it is a feature list whose steps vary in size, which `Padded` cannot fix."""
        usage = self.evidence.survey.main_usage(name)[1]
        return self.evidence.survey.is_list(name) and usage.fewest < usage.most

    def text(self, files: str | list[str] | None = None, features: Code | None = None, **more: Any) -> str:
        order = ["inputs", "label", "sample_weight", "where", "transform"]
        keywords = {name: self.keywords.get(name) for name in order} | more
        specs: list[Any] = [features or self.features] * bool(features or self.features)
        if not features and len(self.features) > 2 and len(set(self.features.values())) == 1:
            specs = [Code(f"dict.fromkeys({list(self.features)}, {next(iter(self.features.values()))})")]
        return str(code("parsed_tfrecords", files or self.files, *specs, **keywords))
