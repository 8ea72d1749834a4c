"""`verify`."""

from keras_dsops import storage
from keras_dsops.catalog import faults, indexing, shards
from keras_dsops.features.needs import needs_of_any_reader
from keras_dsops.records import index_store, naming
from keras_dsops.records.framing import Damage


@storage.listing_once()
def verify(files: naming.Files) -> list[Damage]:
    """Reads every byte of the files, and lists all damage and all records that TensorFlow cannot parse.

    A plain file that was cut exactly between two records is noticed only if it has an index from before.

    >>> for fault in verify("data/train-*"):
    ...     print(fault.path, fault.record, fault.offset, fault.cause)

    Returns:
        The faults in file order; an empty list if the files are sound.
    """
    found: list[Damage] = []
    for index in indexing.scan_files(naming.resolve(files), "Verifying"):
        [shard] = shards.open_shards([index.path], [index])
        foreign = faults.foreign_file(shard)
        non_examples = (
            [foreign]
            if foreign
            else [fault for _, fault in faults.misfits_in_file(shard, needs_of_any_reader(shard.survey))]
        )
        cuts = (index_store.find_cut(index_store.load(index.path, beside=beside), index) for beside in (True, False))
        damage = [*filter(None, cuts)][:1] or index.damage
        found += sorted([*damage, *non_examples], key=lambda fault: fault.offset)
    return found
