"""Turns the bytes of tokens into text that can be shown at once."""

import codecs
from collections.abc import Sequence


class Pieces:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, *, final: bool = False) -> str:
        text = self._held + self._decoder.decode(data, final)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:size])
        )
        end = len(text) - (0 if final else max(doubtful, default=0))
        self._held = text[end:]
        return text[:end]
