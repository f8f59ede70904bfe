"""How the cache holds a token: one 32-bit word, with the id below two flags.

Plain text sets no flag, so its words are its token ids.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

T = TypeVar("T")
Words = npt.NDArray[np.uint32]

DTYPE = np.dtype("<u4")
ID = np.uint32((1 << 30) - 1)
"""The bits of the token id."""
STARTS = np.uint32(1 << 30)
"""The token begins a packed document, so positions restart at it."""
NO_TARGET = np.uint32(1 << 31)
"""The model reads the token, and is not trained to predict it."""

IGNORE = -100
"""The label of a token that is no target, as in PyTorch and transformers."""


def in_groups(
    items: Iterable[T], size: int, length: Callable[[Any], int] = len
) -> Iterator[list[T]]:
    """Consecutive items, whose lengths add up to `size` or more in all groups but the last."""
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + length(item)) >= size:
            yield group
            group, total = [], 0
    if group:
        yield group
