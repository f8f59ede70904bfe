"""How the cache holds a token: one 32-bit word, with the id below two flags.

Plain text sets no flag, so its words are its token ids.
"""

import numpy as np
import numpy.typing as npt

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
