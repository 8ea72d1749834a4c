"""What a schema that was inferred from a sample takes for granted about the other records."""

from keras_dsops.messages import DataError, listing, warn
from keras_dsops.records.feature_counts import FeatureCounts, list_title
from keras_dsops.records.wire import Key


class Assumptions:
    """Notices when a streamed record shows one of them to be wrong.

    Args:
        always_present: Features that no sampled record lacked, and that a record would get a made-up zero for.
        known: The keys that are read, or that had values in the sample.
        inferred: The names whose specs came from the sample. `None` if the user asked for all features.
    """

    def __init__(self, always_present: set[str], known: set[Key], inferred: set[str] | None) -> None:
        self._always_present, self._known, self._inferred = always_present, known, inferred

    def check(self, feature_counts: FeatureCounts, path: str) -> None:
        new = sorted(feature_counts.keys_with_values - self._known)
        if unread := [key for key in new if self._inferred is None or key[0] in self._inferred]:
            names = [list_title(name) if is_list else name for name, is_list in unread]
            raise DataError(
                f"{path!r} has values of {listing(names)}, which would not be read, since the features were inferred "
                "from a sample that has none. Pass `index=True` to infer them from all records, or pass `features`."
            )
        feature_counts = feature_counts.without(
            {(name, True) for name in feature_counts.clashes}
        )  # Only a context feature gets a zero.
        if missing := {name for name in self._always_present.copy() if feature_counts.missing(name)}:
            self._always_present -= missing
            warn(
                f"{listing(sorted(missing))} missing from some records of {path!r} "
                f"({max(map(feature_counts.missing, missing)):,} so far), and filled with 0, 0.0 or b''."
            )
