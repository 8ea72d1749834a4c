"""`infer_schema`."""

from keras_dsops import storage
from keras_dsops.catalog import faults, indexing, shards
from keras_dsops.catalog.evidence import gather_evidence
from keras_dsops.records import naming
from keras_dsops.schema.schema import Schema, record_needs


@storage.listing_once()
def infer_schema(files: naming.Files) -> Schema:
    """The schema that `parsed_tfrecords` would infer for these files.

    It covers every record of indexed data and of up to 64 MiB of other data. Above that, it covers the start
    of every file.

    >>> print(infer_schema("data/train-*"))
    """
    found = naming.resolve(files)
    opened = shards.open_shards(found, indexing.find_indexes(found, "auto"))
    faults.refuse_unreadable(opened, None)
    evidence = gather_evidence(opened)
    schema = evidence.choose({}, evidence.available())
    faults.exclude_misfits(opened, record_needs(schema), faults.log_damage(opened, None))
    return schema
