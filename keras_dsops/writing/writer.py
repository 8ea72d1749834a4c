"""`write_tfrecords`."""

from typing import Any

from keras_dsops import storage
from keras_dsops.messages import check_choice
from keras_dsops.schema.schema import Schema
from keras_dsops.tfdata.record_dataset import RecordDataset
from keras_dsops.writing.destination import Destination
from keras_dsops.writing.encoder import Encoder
from keras_dsops.writing.rows import records_in
from keras_dsops.writing.unbatching import with_classes_of


def write_tfrecords(
    path: storage.Path,
    data: Any,
    *,
    num_shards: int | None = None,
    records_per_shard: int | None = None,
    shard_bytes: int | None = None,
    compression: str | None = None,
    float_dtype: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Writes `tf.train.Example`s in order, with the schema and index that `parsed_tfrecords(path)` will use.

    If it fails, no shard appears and existing files stay as they were. If it is killed while it swaps the shards,
    the next call with the same `path` puts the earlier ones back.

    >>> write_tfrecords("data/train", {"x": np.zeros((100, 28, 28), "uint8"), "y": np.arange(100)})
    ['.../data/train-00000-of-00001.tfrecord']

    Args:
        path: The start of the shards' names, or a directory for them. A name that ends like a record file
            (`.tfrecord`, `.gz`) gives that one file, unless shards are asked for.
        data: A dict of arrays, a DataFrame, anything with an Arrow stream (pyarrow, Polars, DuckDB), a
            `tf.data.Dataset` of dicts, a `RecordDataset`, or an iterable of dicts, DataFrames or Examples.
            A `RecordDataset` gives its next epoch, so build it with `shuffle=False` for a plain copy.
        num_shards: This many shards with equal numbers of records. Data of unknown length waits in a temporary file.
        records_per_shard: At most this many records in a shard.
        shard_bytes: At most this many uncompressed bytes in a shard. Default: 256 MiB.
        compression: `"GZIP"` or `"ZLIB"`. Default: GZIP if `path` ends in `.gz`, ZLIB for `.zz` or `.zlib`, else none.
        float_dtype: How float64 values, Python's floats and decimals are stored. `"float32"` rounds them to the
            floats that every reader knows, and `"float64"` keeps them as raw bytes. `None` rounds too, but raises if
            that would change a whole number, turn a value into 0 or infinity, or move a value by over a
            ten-thousandth of its feature's range.
        overwrite: Replace the TFRecord shards of this name, with their schema and index. No other file is touched.

    Returns:
        The paths of the shards.
    """
    check_choice("float_dtype", float_dtype, (None, "float32", "float64"))
    destination = Destination(path, num_shards, records_per_shard, shard_bytes, compression, overwrite)
    (records, length), encoder = records_in(data), Encoder(float_dtype)

    def schema() -> Schema:
        return with_classes_of(data, encoder.finish()) if isinstance(data, RecordDataset) else encoder.finish()

    return destination.write(encoder.encode(records), length, schema)
