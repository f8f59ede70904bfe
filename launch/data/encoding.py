"""From pieces of documents to the words of the cache."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fp8dist.launch.data import formats, words
from fp8dist.launch.data.documents import Piece
from fp8dist.launch.data.words import Words

_BATCH = 4 * formats.PIECE
"""Characters in one call of the tokenizer, which spreads small documents over its threads."""
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


class Encoded(NamedTuple):
    words: Words
    place: str
    ends: bool
    """Whether a document ends with these words."""


class Encoder:
    """A transformers tokenizer, or `None` for bytes, with the tokens around each document."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.before: list[int] = []
        self.after = [0]
        if tokenizer is not None:
            if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
                self.before = [tokenizer.bos_token_id]
            self.after = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything in the tokenizer that changes the tokens."""
        rules: list[Any] = [self.before, self.after]
        if (tokenizer := self.tokenizer) is not None:
            backend = self.backend()
            rules += [backend.to_str() if backend else sorted(tokenizer.get_vocab().items())]
            rules += [tokenizer.split_special_tokens, tokenizer.special_tokens_map]
            rules += [tokenizer.chat_template]
        return hashlib.sha256(json.dumps(rules, default=str).encode()).hexdigest()

    def encode(self, pieces: Iterable[Piece]) -> Iterator[Encoded]:
        """The words of text and of token ids."""
        self.backend()
        parts = (part for piece in pieces for part in self._parts(piece))
        for batch in words.in_groups(parts, _BATCH, lambda part: len(part.content)):
            texts = [part.content for part in batch if isinstance(part.content, str)]
            ids = iter(self._ids(texts))
            for content, place, starts, ends, context in batch:
                if isinstance(content, str):
                    framed = self.before * starts + next(ids)[context:] + self.after * ends
                    content = np.array(framed, words.DTYPE)
                assert isinstance(content, np.ndarray)
                yield Encoded(content, place, ends)

    def _parts(self, piece: Piece) -> Iterator[Piece]:
        """Cuts a long record, since a tokenizer takes over 100 bytes of memory for each character.

        The tokens stay those of the whole text: a cut is made only where the text after it leaves
        the tokens before it alone, and each part is tokenized behind the end of the last.
        """
        text = piece.content
        if not (isinstance(text, str) and piece.starts and piece.ends and text[formats.PIECE :]):
            yield piece
            return
        begin, context, search_from = 0, 0, formats.PIECE
        while found := _WORD_END.search(text, search_from):
            cut = found.start()
            alone, followed = self._ids([text[cut - _CONTEXT : cut + n] for n in (0, _CONTEXT)])
            search_from = cut + _CONTEXT
            if followed[: len(alone)] == alone:
                yield Piece(text[begin:cut], piece.place, begin == 0, False, context)
                begin, context, search_from = cut - _CONTEXT, len(alone), cut + formats.PIECE
        yield Piece(text[begin:], piece.place, begin == 0, True, context)

    def _ids(self, texts: list[str]) -> Any:
        """The token ids of each text, as lists."""
        if self.tokenizer is None or not texts:
            return (list(text.encode()) for text in texts)
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # transformers' own call would also work out each token's offsets.
        return (one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False))

    def backend(self) -> Any:
        """The tokenizer's Rust half, if it has one, set up as transformers sets it for a call."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is not None:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend
