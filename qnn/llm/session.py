"""A sequence of tokens that a model has read."""

import threading
from collections.abc import Sequence

import numpy as np

from qnn.api.model import Model
from qnn.dtypes import Array
from qnn.errors import InputError, LimitError
from qnn.llm.options import token_ids, whole_number
from qnn.resources import refusing_when_memory_ends

#: The most tokens that are read at once. A product unpacks its weights once for them all.
CHUNK = 128


class Session:
    """Keeps the keys and values of its tokens. Sessions share the weights and nothing else."""

    def __init__(self, decoder: Model, vocabulary: int, context: int) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._context = context
        self._tokens: list[int] = []
        self._lock = threading.Lock()

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    @refusing_when_memory_ends()
    def feed(self, tokens: Sequence[int] | Array, *, all_logits: bool = False) -> Array:
        """Read more tokens. Return the logits after the last, or a row of them after each."""
        ids = token_ids(tokens, self._vocabulary)
        if not ids.size:
            raise InputError("there are no tokens to feed")
        with self._lock:
            require_room(self.length, len(ids), self._context)
            logits = self._run(ids, all_logits)
            self._tokens += ids.tolist()
        return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        with self._lock:
            del self._tokens[whole_number("the length", length, 0, self.length) :]

    def _prepare(self, count: int) -> None:
        """Compile what feeding so many tokens needs."""
        for size in {min(count, CHUNK), count % CHUNK} - {0}:
            self._decoder._prepare((size,), (), (1,))

    def _run(self, ids: Array, all_logits: bool) -> Array:
        every = np.empty((len(ids) if all_logits else 0, self._vocabulary), np.float32)
        for start in range(0, len(ids), CHUNK):
            chunk, position = ids[start : start + CHUNK], np.array(self.length + start, np.int32)
            wanted = np.arange(0 if all_logits else len(chunk) - 1, len(chunk), dtype=np.int32)
            logits: Array = self._decoder(chunk, position, wanted)
            if all_logits:
                every[start : start + CHUNK] = logits
        return every if all_logits else logits[0]


def require_room(held: int, more: int, context: int) -> None:
    if held + more > context:
        raise LimitError(
            f"the context is full: it takes {context:,} tokens, and this makes {held + more:,}; "
            "load the model with a larger context, or shorten the text"
        )
