"""Randomness as a function of the job's seed, so that a step number restores all of it."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A 63-bit number that depends only on `parts`, on any machine and in any version."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_everything(*parts: object) -> None:
    """Seeds every generator that a model might draw from."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def shuffled(index: int, size: int, *key: object) -> int:
    """Entry `index` of a random permutation of `range(size)`, which is never held in memory.

    A Feistel network permutes the next power of four, and is applied until it lands in range.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            left, right = right, left ^ (derive_seed(*key, turn, right) & mask)
        index = left << half | right
        if index < size:
            return index
