"""Byte-level BPE."""

import itertools
import re
import unicodedata

from qnn.errors import UnsupportedError
from qnn.frontend.gguf import Metadata
from qnn.frontend.gguf.vocabulary import SPLITTINGS
from qnn.llm.text.merging import merged

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
#: A token spells each byte as one visible character.
_SPELLINGS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_INVISIBLE)
}
_BYTES = {spelling: bytes([byte]) for byte, spelling in _SPELLINGS.items()}


class BytePairs:
    adds_space = False

    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        name = metadata.get("tokenizer.ggml.pre", str, "default")
        if name not in SPLITTINGS:
            raise UnsupportedError(
                f"the pre-tokenizer {name[:80]!r} is unsupported; qnn has {', '.join(SPLITTINGS)}"
            )
        splitting = SPLITTINGS[name]
        self.adds_bos, self._whole_words = splitting.adds_bos, splitting.whole_words
        self._patterns = list(map(_ascii_pattern, splitting.patterns))
        self._ids = ids
        merges = metadata.strings("tokenizer.ggml.merges")
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))

    def encode(self, text: str) -> list[int]:
        words = self._words(text)
        known = {word: self._tokens(word) for word in set(words)}
        return [token for word in words for token in known[word]]

    def bytes_of(self, token: str) -> bytes:
        return b"".join([_BYTES.get(each) or each.encode(errors="replace") for each in token])

    def _words(self, text: str) -> list[str]:
        parts = [text.translate({ord(each): _stand_in(each) for each in set(text)})]
        for pattern in self._patterns:
            parts = [piece for part in parts for piece in pattern.split(part) if piece]
        cuts = itertools.accumulate(map(len, parts), initial=0)
        return [text[start:end] for start, end in itertools.pairwise(cuts)]

    def _tokens(self, word: str) -> list[int]:
        ids, spelled = self._ids, word.encode().decode("latin-1").translate(_SPELLINGS)
        if self._whole_words and spelled in ids:
            return [ids[spelled]]
        pieces = merged(spelled, lambda left, right: self._ranks.get(f"{left} {right}"))
        # Some vocabularies lack a few control bytes. Their own tokenizers drop those too.
        parts = (part for piece in pieces for part in ([piece] if piece in ids else piece))
        return [ids[part] for part in parts if part in ids]


def _stand_in(character: str) -> str:
    """An ASCII character of the same class, since `re` has no Unicode categories."""
    if character.isascii():
        return character
    category = unicodedata.category(character)[0]
    return "\t" if character.isspace() else {"L": "x", "N": "0"}.get(category, "?")


def _ascii_pattern(pattern: str) -> re.Pattern[str]:
    in_sets = re.sub(r"\[.*?\]", lambda found: found[0].replace(r"\p{L}", "A-Za-z"), pattern)
    plain = in_sets.replace(r"\p{L}", "[A-Za-z]").replace(r"\p{N}", r"\d")
    return re.compile(f"({plain})", re.ASCII)
