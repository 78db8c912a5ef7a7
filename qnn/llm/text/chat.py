"""From messages to tokens, by the model's template. Only the template can make a special token."""

import json
import secrets
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from qnn.errors import InputError, ModelError
from qnn.llm.text.tokenizer import Tokenizer, any_of, require_text

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_SECONDS = 30
_PRIVATE_USE = range(0xF0000, 0xFFFFE)


def encode_chat(tokenizer: Tokenizer, template: str, messages: Messages) -> list[int]:
    _check(messages)
    if not template:
        raise InputError("the model has no chat template, so it can only continue a text (--raw)")
    mark = _unused_character(template + "".join(tokenizer.special) + _strings_of(messages))
    variables = {"messages": _defused(messages, tokenizer, mark), "add_generation_prompt": True}
    for role, index in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
        variables[role] = "" if index is None else tokenizer.tokens[index]
    tokens = []
    for index, part in enumerate(any_of(tokenizer.special).split(_render(template, variables))):
        tokens += (
            [tokenizer.special[part]] if index % 2 else tokenizer.encode(part.replace(mark, ""))
        )
    return tokens if tokens[:1] == tokenizer.opening else tokenizer.opening + tokens


def _check(messages: Messages) -> None:
    expected = "expected a string, or a list of {'role': ..., 'content': ...}"
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"the prompt is {repr(messages)[:60]}; {expected}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InputError(f"message {index} is a {type(message).__name__}; {expected}")
        for key in ("role", "content"):
            require_text(f"the {key} of message {index}", message.get(key))
        # Some templates spell a special token from the role.
        if not message["role"].isidentifier():
            raise InputError(f"the role of message {index} is {message['role']!r}; expected a word")


def _strings_of(messages: Messages) -> str:
    try:
        return json.dumps(list(map(dict, messages)), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the messages hold more than JSON can: {error}") from None


def _unused_character(text: str) -> str:
    unused = set(_PRIVATE_USE).difference(map(ord, text))
    if not unused:
        raise InputError("the messages hold every private-use character, and qnn needs one")
    return chr(secrets.choice(list(unused)))


def _defused(messages: Messages, tokenizer: Tokenizer, mark: str) -> Any:
    """Put the mark inside each special token, and inside each that the next text could finish."""
    openings = {text[:end] for text in tokenizer.special for end in range(1, len(text))}
    longest = max(map(len, tokenizer.special), default=0)
    whole = any_of(tokenizer.special)

    def defuse(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {defuse(key): defuse(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(defuse, item))
        if not isinstance(item, str):
            return item
        parts, done, at = [], 0, 0
        while found := whole.search(item, at):
            at = found.start() + 1
            parts.append(item[done:at])
            done = at
        text = mark.join([*parts, item[done:]])
        kept = text.rstrip()
        is_open = any(kept[-size:] in openings for size in range(1, longest))
        return kept + mark + text[len(kept) :] if is_open else text

    return defuse(messages)


def _render(template: str, variables: Mapping[str, Any]) -> str:
    """In a process of its own, since Jinja's sandbox bounds neither time nor memory."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("render.py"))]
    request = json.dumps(
        {"path": list(map(str, sys.path)), "template": template, "variables": variables}
    )
    try:
        done = subprocess.run(
            command, input=request.encode(), capture_output=True, timeout=_SECONDS
        )
        answer = json.loads(done.stdout)
    except (subprocess.TimeoutExpired, ValueError):
        raise ModelError("the chat template took too much time or memory") from None
    except OSError as error:
        raise ModelError(f"cannot start Python to run the chat template: {error}") from None
    if "refusal" in answer:
        raise InputError(f"the chat template refuses these messages: {answer['refusal']}")
    if "error" in answer:
        raise ModelError(f"the chat template failed: {answer['error']}")
    return require_text("what the chat template made", answer["text"])
