"""An answer, as it is being made."""

import time
from collections.abc import Iterator, Sequence

from qnn.errors import LimitError
from qnn.llm.sampling import Sampler
from qnn.llm.session import Session
from qnn.llm.text.pieces import Pieces
from qnn.llm.text.tokenizer import Tokenizer


class Generation(Iterator[str]):
    """Yields pieces of text, each of whole characters. Its attributes tell of the work so far."""

    def __init__(
        self,
        session: Session,
        tokenizer: Tokenizer,
        prompt: list[int],
        sampler: Sampler,
        *,
        max_tokens: int | None,
        stops: Sequence[str],
        drops_space: bool,
    ) -> None:
        #: The tokens that were chosen.
        self.tokens: list[int] = []
        #: How much of the prompt had to be read, since the session did not hold it yet.
        self.prompt_tokens = 0
        self.prompt_seconds = 0.0
        #: The time for the tokens after the first, which comes with the prompt.
        self.seconds = 0.0
        #: Why it ended: "end" for the model's own end token, "stop", or "max_tokens".
        self.reason: str | None = None
        self._session, self._tokenizer = session, tokenizer
        self._pieces = self._text(self._chosen(prompt, sampler, max_tokens), stops, drops_space)

    def __next__(self) -> str:
        while not (piece := next(self._pieces)):
            pass
        return piece

    def _text(
        self, tokens: Iterator[int], stops: Sequence[str], drops_space: bool
    ) -> Iterator[str]:
        pieces = Pieces(stops)
        try:
            for token in tokens:
                data = self._tokenizer.bytes_of(token)
                yield pieces.push(data.removeprefix(b" ") if drops_space else data)
                drops_space = drops_space and not data
                if pieces.stopped:
                    self.reason = "stop"
                    return
        except LimitError:
            yield pieces.push(b"", final=True)
            raise
        yield pieces.push(b"", final=True)

    def _chosen(self, prompt: list[int], sampler: Sampler, most: int | None) -> Iterator[int]:
        pairs = zip(self._session.tokens, prompt[:-1], strict=False)
        same = [held == wanted for held, wanted in pairs]
        self._session.rewind([*same, False].index(False))
        unread = prompt[self._session.length :]
        while len(self.tokens) != most:
            if len(self.tokens) < 2:
                self._session._prepare(len(unread))
            start = time.perf_counter()
            token = sampler.choose(self._session.feed(unread))
            if self.tokens:
                self.seconds += time.perf_counter() - start
            else:
                self.prompt_tokens, self.prompt_seconds = len(unread), time.perf_counter() - start
            self.tokens.append(token)
            if token in self._tokenizer.endings:
                self.reason = "end"
                return
            yield token
            unread = [token]
        self.reason = "max_tokens"
