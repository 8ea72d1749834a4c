"""What the numbers in the kernels' arrays mean."""

import numpy as np

# The kind of a feature. The first four are the field numbers in `tf.train.Feature`.
KIND_COUNT = 5
UNSET, BYTES, FLOAT, INT64, MALFORMED = range(KIND_COUNT)

# The verdict on a record. One with broken feature lists can still be read as an Example.
SOUND, FOREIGN, BROKEN_LISTS = range(3)


def _ints(*fields: str) -> np.dtype:
    return np.dtype([(field, np.int64) for field in fields], align=True)


# A column's name: where its bytes are, the first eight of them, twice their number plus 1 for a feature list, the
# column that came after it last time, and its row in the current record. Column 0 stands for the start of a record.
NAME = _ints("start", "head", "code", "next", "row")

# One feature of one record. A feature list's length is its steps, and fewest and most count the values in a step.
# Its total is all the values that a parser may make of it.
ROW = _ints("record", "column", "kind", "fewest", "most", "length", "total")

# The fields of `feature_counts.Usage`, for each kind of each column.
USAGE = _ints("records", "filled", "fewest", "most", "divisor")

# A column to decode: its kind, its number of values or 0 if that varies, and where its default starts or -1 if it has
# none. Then the address of its first row, the bytes from row to row, whether its one integer is written as a float,
# and whether that has rounded one. Last, where the current record has its value, and the last record that is written.
COLUMN_SPEC = _ints("kind", "size", "default", "output", "stride", "as_float", "is_rounded", "begin", "end", "done_for")

# Where a walk through a deflate stream stands: the bit of the input, the byte of the output, the kind of its block,
# whether that is the stream's last, and the bytes that are left of a stored one.
WALK = _ints("bit", "offset", "block", "is_last", "left")
STORED, FIXED, DYNAMIC, BETWEEN_BLOCKS = 0, 1, 2, -1
REACHED, STREAM_ENDED, LOST = range(3)

# Of deflate: how far back a copy may reach, the sizes of its alphabets, and the order of the lengths in a header.
HISTORY_BYTES, LITERAL_CODES, DISTANCE_CODES = 2**15, 288, 32
CODE_LENGTH_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15])
