"""Numbers the names of features, by their bytes. `slots` is an open hash table of columns, in which 0 is empty."""

from typing import Any

import numpy as np
from numba import types

from keras_dsops.kernels.machine import BYTES_IN, INTS_OUT, NAMES, helper, kernel, low_bytes, word_at

_ODD_CONSTANT = 0x9E3779B97F4A7C15 - 2**64


@helper
def is_name(data: np.ndarray, at: int, code: int, name: Any, spellings: np.ndarray) -> bool:
    size, done = code >> 1, 8
    if name["code"] != code or name["head"] != low_bytes(word_at(data, at), size):
        return False
    while done < size:
        if low_bytes(word_at(data, at + done) ^ word_at(spellings, name["start"] + done), size - done):
            return False
        done += 8
    return True


@helper
def slot_of(data: np.ndarray, at: int, code: int, names: np.ndarray, spellings: np.ndarray, slots: np.ndarray) -> int:
    """The slot that holds the name, or the empty one where it belongs."""
    mixed, size = code, code >> 1
    for done in range(0, size, 8):
        mixed = (mixed ^ mixed >> 29 ^ low_bytes(word_at(data, at + done), size - done)) * _ODD_CONSTANT
    slot = ((mixed ^ mixed >> 32) * _ODD_CONSTANT >> 40) & (len(slots) - 1)
    while slots[slot] and not is_name(data, at, code, names[slots[slot]], spellings):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel(NAMES, BYTES_IN, INTS_OUT, types.int64)
def fill_slots(names: np.ndarray, spellings: np.ndarray, slots: np.ndarray, columns: int) -> None:
    for column in range(1, columns):
        name = names[column]
        name["head"] = low_bytes(word_at(spellings, name["start"]), name["code"] >> 1)
        slots[slot_of(spellings, name["start"], name["code"], names, spellings, slots)] = column
