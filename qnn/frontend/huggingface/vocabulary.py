"""From tokenizer.json and its companions to GGUF's `tokenizer.` entries."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import TokenType

from qnn import files
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.gguf import Metadata
from qnn.frontend.gguf.vocabulary import SPLITTINGS
from qnn.frontend.huggingface.documents import read_document


def vocabulary_entries(folder: Path, config: Metadata, count: int) -> dict[str, Any]:
    if not (folder / "tokenizer.json").exists():
        return {"tokenizer.ggml.model": "none"}
    document = read_document(folder / "tokenizer.json")
    options = read_document(folder / "tokenizer_config.json", required=False)
    generation = read_document(folder / "generation_config.json", required=False)
    try:
        entries = _tokens(document.entries, count)
        Metadata(entries).strings("tokens")
        entries |= _roles(entries["tokens"], options, config, generation)
        template = json.dumps(document.entries.get("post_processor", {}))
        adds_bos = re.search(r'"single": \[\{"SpecialToken"', template) is not None
        entries["add_bos_token"] = np.bool_(adds_bos or options.get("add_bos_token", bool, False))
        chat = _chat_template(folder, options)
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"the tokenizer's files are damaged: {error!r}") from None
    found = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    return found | ({"tokenizer.chat_template": chat} if chat else {})


def _tokens(document: Any, count: int) -> dict[str, Any]:
    model = document["model"]
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedError(f"the tokenizer is {model['type']!r}; qnn reads BPE")
    # The table of a model is often longer than its vocabulary.
    tokens = [f"[PAD{index}]" for index in range(count)]
    kinds = np.full(count, TokenType.UNUSED, np.int32)
    for text, index in model["vocab"].items():
        byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[index], kinds[index] = text, TokenType.BYTE if byte else TokenType.NORMAL
    for added in document.get("added_tokens", ()):
        if (index := added["id"]) < count:
            tokens[index] = text = added["content"]
            special = added["special"] or (text.startswith("<|") and text.endswith("|>"))
            kinds[index] = TokenType.CONTROL if special else TokenType.USER_DEFINED
    pairs = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    entries = {"tokens": tokens, "token_type": kinds}
    if not model.get("byte_fallback"):
        splitting = _splitting(document.get("pre_tokenizer"), model.get("ignore_merges", False))
        return entries | {"model": "gpt2", "pre": splitting, "merges": list(map(" ".join, pairs))}
    # SentencePiece merges the pair with the best score first.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
    scores = np.array([-ranks.get(text, len(pairs)) for text in tokens], np.float32)
    steps = json.dumps([document.get("normalizer"), document.get("pre_tokenizer")])
    prefixed = re.search(r'"Prepend"|_scheme": "(first|always)|add_prefix_space": true', steps)
    spaced = np.bool_(prefixed is not None)
    return entries | {"model": "llama", "scores": scores, "add_space_prefix": spaced}


def _splitting(splitter: Any, whole_words: bool) -> str:
    patterns: list[str] = []
    for step in splitter.get("pretokenizers", [splitter]) if splitter else ():
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += SPLITTINGS["gpt-2"].patterns if step.get("use_regex", True) else ()
            case _:
                patterns.append(repr(step))
    alike = [name for name, known in SPLITTINGS.items() if known.patterns == tuple(patterns)]
    if not alike or (whole_words and not SPLITTINGS[alike[0]].whole_words):
        raise UnsupportedError(
            f"the tokenizer splits text by {str(patterns)[:300]}; "
            "qnn splits it as Llama 3, Qwen, SmolLM or GPT-2 does"
        )
    return alike[0]


def _roles(tokens: list[str], options: Metadata, *configs: Metadata) -> dict[str, Any]:
    """The ids of the tokens that begin and end a text."""
    entries: dict[str, Any] = {}
    for role, keys in {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"]}.items():
        named = options.entries.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        ids = [tokens.index(named)] if named in tokens else []
        for config in configs:
            given = config.entries.get(f"{role}_token_id", [])
            ids += given if isinstance(given, list) else [given]
        distinct = dict.fromkeys(index for index in ids if 0 <= index < len(tokens))
        entries |= {f"{k}_token_id": np.uint32(v) for k, v in zip(keys, distinct, strict=False)}
    return entries


def _chat_template(folder: Path, options: Metadata) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return files.read_file(path).decode()
    found = options.entries.get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}.get("default")
    return None if found is None else Metadata({"chat_template": found}).get("chat_template", str)
