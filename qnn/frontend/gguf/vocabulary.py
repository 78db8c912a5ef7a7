"""What GGUF's names for tokenizers stand for."""

import attrs

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2_WORDS = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words_with(numbers: str) -> str:
    return (
        rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{numbers}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@attrs.frozen
class Splitting:
    """How byte-level BPE cuts a text into the words that it merges within."""

    #: Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    #: A word that is in the vocabulary is one token, whatever the merges would make of it.
    whole_words: bool = False
    #: Whether a text starts with the BOS token, where the file does not say.
    adds_bos: bool = False


_LLAMA3 = Splitting((_words_with(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
_QWEN2 = Splitting((_words_with(r"\p{N}"),))

#: By the value of `tokenizer.ggml.pre`.
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "smollm": Splitting((r"\p{N}", _GPT2_WORDS)),
    "gpt-2": Splitting((_GPT2_WORDS,)),
}
