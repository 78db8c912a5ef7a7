"""`qnn.llm.load`, and what it returns."""

from collections.abc import Sequence

import attrs

from qnn import files
from qnn.api.model import Model
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.frontend.gguf import Checkpoint
from qnn.frontend.gguf.architecture import Architecture
from qnn.ir import Graph
from qnn.llm.decoder import decoder_graph
from qnn.llm.generation import Generation
from qnn.llm.options import token_ids, whole_number
from qnn.llm.sampling import Sampler
from qnn.llm.session import Session, require_room
from qnn.llm.sources import naming, read_checkpoint
from qnn.llm.text.chat import Messages, encode_chat
from qnn.llm.text.tokenizer import Tokenizer, require_text
from qnn.target import Target

#: The context of a model that was trained for more, unless more is asked for.
USUAL_CONTEXT = 8192
_LONGEST_CONTEXT = 2**20


def load(
    source: files.PathLike,
    target: str | Target = "native",
    threads: int | None = None,
    context: int | None = None,
) -> "LanguageModel":
    """Open a GGUF file, a Hugging Face folder or a repository, such as "owner/name".

    `context` is the most tokens that a session holds. Code is compiled when it is first needed.
    """
    if context is not None:
        context = whole_number("context", context, 1, _LONGEST_CONTEXT)
    checkpoint = read_checkpoint(source)
    with naming(source):
        return LanguageModel(DecoderSource.of(checkpoint, context), target, threads)


@attrs.frozen(eq=False)
class DecoderSource:
    """A graph that is built only if the cache does not hold its code."""

    checkpoint: Checkpoint
    architecture: Architecture
    context: int

    @staticmethod
    def of(checkpoint: Checkpoint, context: int | None = None) -> "DecoderSource":
        sizes = Architecture.of(checkpoint)
        return DecoderSource(checkpoint, sizes, context or min(sizes.context, USUAL_CONTEXT))

    @property
    def digest(self) -> str:
        return f"{self.checkpoint.identity} {self.context}"

    def tokenizer(self) -> Tokenizer | None:
        metadata = self.checkpoint.metadata
        if metadata.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
            return None
        return Tokenizer(metadata, self.architecture.vocabulary)

    def parse(self) -> Graph:
        return decoder_graph(self.checkpoint, self.architecture, self.context)


class LanguageModel:
    """A compiled decoder and its tokenizer. It may be used from several threads at once."""

    def __init__(self, source: DecoderSource, target: str | Target, threads: int | None) -> None:
        self._metadata = source.checkpoint.metadata
        #: The most tokens that a session holds.
        self.context = source.context
        #: The number of logits.
        self.vocabulary = source.architecture.vocabulary
        self._found_tokenizer = source.tokenizer()
        self._decoder = Model(source, target, threads)

    @property
    def target(self) -> str:
        return self._decoder.target

    @property
    def threads(self) -> int:
        return self._decoder.threads

    @property
    def chat_template(self) -> str:
        """The model's Jinja template, or "" if it can only continue a text."""
        return self._metadata.get("tokenizer.chat_template", str, "")

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._found_tokenizer is None:
            raise InputError("the model has no tokenizer; a session takes token ids without one")
        return self._found_tokenizer

    def tokenize(self, text: str) -> list[int]:
        """The tokens of a text. None is special, even if the text spells one."""
        return self._tokenizer.encode(text)

    def detokenize(self, tokens: Sequence[int] | Array) -> str:
        """The text of some tokens. Special ones have none."""
        return self._tokenizer.decode(token_ids(tokens, self.vocabulary).tolist())

    def prompt_tokens(self, prompt: str | Messages) -> list[int]:
        """What `generate` feeds the model for this prompt, special tokens included."""
        tokenizer = self._tokenizer
        if not isinstance(prompt, str):
            return encode_chat(tokenizer, self.chat_template, prompt)
        tokens = tokenizer.opening + tokenizer.encode(prompt)
        return tokens or ([] if tokenizer.bos is None else [tokenizer.bos])

    def session(self) -> Session:
        """Start an empty sequence."""
        return Session(self._decoder._fork(), self.vocabulary, self.context)

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        session: Session | None = None,
    ) -> Generation:
        """Continue a string, or answer a list of {"role", "content"} messages, piece by piece.

        It ends at the model's end token, before a `stop` string, or after `max_tokens`. A `session`
        keeps as much as it shares with the prompt, so a chat reads each message only once.
        """
        sampler = Sampler(temperature, top_k, top_p, min_p, seed)
        most = None if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        listed = stop if isinstance(stop, list | tuple | set) else [] if stop is None else [stop]
        stops = [require_text("a stop string", each) for each in listed]
        if "" in stops:
            raise InputError("a stop string is empty")
        if session is not None and not isinstance(session, Session):
            raise InputError(f"session is a {type(session).__name__}; expected a Session")
        if session and session._decoder._dispatcher.recipe is not self._decoder._dispatcher.recipe:
            raise InputError("the session is another model's")
        if not (tokens := self.prompt_tokens(prompt)):
            raise InputError("the prompt is empty, and the model has no token that begins a text")
        require_room(0, len(tokens), self.context)
        return Generation(
            session or self.session(),
            self._tokenizer,
            tokens,
            sampler,
            max_tokens=most,
            stops=stops,
            drops_space=self._tokenizer.adds_space and not (isinstance(prompt, str) and prompt),
        )
