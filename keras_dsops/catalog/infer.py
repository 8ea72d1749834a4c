"""`infer_schema`."""

from keras_dsops.catalog import faults, indexing, sources
from keras_dsops.records import paths
from keras_dsops.schema.needs import schema_needs
from keras_dsops.schema.schema import Schema


def infer_schema(files: paths.Files) -> Schema:
    """The schema that `parsed_tfrecords` would infer for these files.

    It covers every record of indexed data and of up to 64 MiB of other data. Above that, it covers the start
    of every file.

    >>> print(infer_schema("data/train-*"))
    """
    found = paths.resolve(files)
    opened = sources.open_sources(found, indexing.find_indexes(found, "auto"))
    faults.refuse_unreadable(opened, None)
    evidence = sources.gather_evidence(opened)
    schema = evidence.choose({}, evidence.available())
    faults.exclude_misfits(opened, schema_needs(schema), None)
    return schema
