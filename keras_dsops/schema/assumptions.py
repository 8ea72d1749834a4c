"""What a schema that was inferred from a sample takes for granted about the other records."""

from keras_dsops.messages import listing, warn
from keras_dsops.records.survey import Survey


class Assumptions:
    """Warns, once for each feature, when a streamed record shows one of them to be wrong.

    Args:
        always_present: Features that no sampled record lacked, and that a record would get a made-up zero for.
        all_names: Every name in the sample, if the user asked for all features; else `None`.
    """

    def __init__(self, always_present: set[str], all_names: set[str] | None) -> None:
        self._always_present = always_present
        self._all_names = all_names

    def check(self, survey: Survey, path: str) -> None:
        survey = survey.without({(name, True) for name in survey.clashes})  # Only a context feature gets a zero.
        if missing := {name for name in self._always_present.copy() if survey.missing(name)}:
            self._always_present -= missing
            warn(
                f"{listing(sorted(missing))} missing from some records of {path!r} "
                f"({max(map(survey.missing, missing)):,} so far), and filled with 0, 0.0 or b''."
            )
        if self._all_names is not None and (new := set(survey.names) - self._all_names):
            self._all_names |= new
            warn(f"{path!r} has {listing(sorted(new))}, not in the sample and so not read. Pass `index=True`.")
