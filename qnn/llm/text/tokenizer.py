"""A model's vocabulary: which tokens are special, and the bytes that the others stand for."""

import re
from collections.abc import Iterable

from gguf.constants import TokenType

from qnn.errors import InputError, ModelError, UnsupportedError
from qnn.frontend.gguf import Metadata
from qnn.llm.text.byte_pairs import BytePairs
from qnn.llm.text.sentence_pieces import SentencePieces

#: Many files name only one of the tokens that end an answer.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as its one group."""
    choices = map(re.escape, sorted(filter(None, texts), key=len, reverse=True))
    return re.compile(f"({'|'.join(choices) or '(?!)'})")


def require_text(role: str, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"{role} is a {type(text).__name__}; expected a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{role} is not valid Unicode at character {error.start}") from None
    return text


class Tokenizer:
    def __init__(self, metadata: Metadata, count: int) -> None:
        model = metadata.get("tokenizer.ggml.model", str, "none")
        if model not in ("llama", "gpt2"):
            raise UnsupportedError(
                f"the tokenizer is {model[:80]!r}; qnn has SentencePiece ('llama') and "
                "byte-level BPE ('gpt2')"
            )
        self.tokens = tokens = metadata.strings("tokenizer.ggml.tokens")
        if len(tokens) != count:
            raise ModelError(f"the vocabulary has {len(tokens)} tokens, and the model {count}")
        kinds = metadata.numbers("tokenizer.ggml.token_type", count, TokenType.NORMAL).tolist()
        self.bos, self.eos, *others = (
            _token_id(metadata, role, count, default if model == "llama" else None)
            for role, default in {"bos": 1, "eos": 2, "eot": None, "eom": None}.items()
        )
        named = [index for index, text in enumerate(tokens) if text in _ENDINGS]
        #: The tokens that end an answer.
        self.endings = {index for index in (self.eos, *others, *named) if index is not None}
        for index in (*named, self.bos, self.eos):
            if index is not None and (index in named or kinds[index] == TokenType.USER_DEFINED):
                kinds[index] = TokenType.CONTROL
        self._kinds = kinds
        #: The tokens that text never turns into.
        self.special = self._ids_of(TokenType.CONTROL, TokenType.UNKNOWN)
        self._added = self._ids_of(TokenType.USER_DEFINED)
        self._added_pattern = any_of(self._added)
        ordinary = self._ids_of(TokenType.NORMAL, TokenType.BYTE)
        self._model = (
            SentencePieces(metadata, ordinary, count)
            if model == "llama"
            else BytePairs(metadata, ordinary)
        )
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, self._model.adds_bos)
        #: The tokens that go before a text.
        self.opening = [self.bos] if adds_bos and self.bos is not None else []
        #: Whether encoding puts a space before the text.
        self.adds_space = self._model.adds_space

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, part in enumerate(self._added_pattern.split(require_text("the text", text))):
            if part:
                tokens += [self._added[part]] if index % 2 else self._model.encode(part)
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        return text.removeprefix(" " * self.adds_space)

    def bytes_of(self, token: int) -> bytes:
        text, kind = self.tokens[token], self._kinds[token]
        if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind == TokenType.USER_DEFINED:
            return text.encode(errors="replace")
        return self._model.bytes_of(text) if kind in (TokenType.NORMAL, TokenType.BYTE) else b""

    def _ids_of(self, *kinds: int) -> dict[str, int]:
        pairs = enumerate(zip(self.tokens, self._kinds, strict=True))
        return {text: index for index, (text, kind) in pairs if kind in kinds and text}


def _token_id(metadata: Metadata, role: str, count: int, default: int | None) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    index = metadata.get(key, int) if key in metadata else default
    return index if index is not None and 0 <= index < count else None
