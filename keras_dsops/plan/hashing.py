"""Randomness as a pure function of integers, the same in every NumPy version."""

import hashlib

import numpy as np

# The SplitMix64 generator (Steele, Lea and Flood, 2014).
STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))

# A shuffle sorts words that hold 30 random bits, and below them the position that is read back.
POSITION_BITS = 28
_RANDOM_MASK = (2**30 - 1) << POSITION_BITS


def derive(*parts: int | str) -> int:
    """A non-negative 63-bit seed. Unlike `seed + epoch`, neighbouring inputs share nothing."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def random_bits(seed: int, counters: np.ndarray) -> np.ndarray:
    words = counters.astype(np.uint64)
    words *= np.uint64(STEP)
    words += np.uint64(seed)
    for shift, factor in ROUNDS:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words


def uniform(seed: int, counters: np.ndarray) -> np.ndarray:
    return (random_bits(seed, counters) >> np.uint64(11)) / 2.0**53


def permutation(seed: int, size: int, origin: int = 0) -> np.ndarray:
    """A uniform shuffle of `range(size)`, drawn from the counters that start at `origin`."""
    positions = np.arange(size)
    words = random_bits(seed, positions + origin).view(np.int64)
    words &= _RANDOM_MASK
    words |= positions
    words.sort()
    words &= (1 << POSITION_BITS) - 1
    return words
