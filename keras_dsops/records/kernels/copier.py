"""Copies many stretches of bytes in one call."""

import numpy as np

from keras_dsops.records.kernels.machine import BYTES_IN, BYTES_OUT, INTS_IN, kernel


@kernel(BYTES_IN, INTS_IN, INTS_IN, BYTES_OUT, INTS_IN)
def copy_spans(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
    """The `sizes[i]` bytes of `data` from `starts[i]` go to `out`, from `places[i]` on."""
    for span in range(len(starts)):
        source, target = data[starts[span] :], out[places[span] :]
        for at in range(sizes[span]):
            target[np.uint64(at)] = source[np.uint64(at)]
