"""`qnn.llm.compare`."""

import attrs
import numpy as np
from tqdm import tqdm

from qnn.dtypes import Array
from qnn.errors import InputError, ModelError
from qnn.llm.model import LanguageModel
from qnn.llm.options import whole_number
from qnn.llm.session import CHUNK

#: The model starts afresh after so many tokens.
WINDOW = 512


@attrs.frozen
class Comparison:
    """Means over the predictions of each next token of a text."""

    tokens: int
    #: The first model's, and the second's.
    perplexity: tuple[float, float]
    #: Of the second model's predictions from the first's, in nats.
    kl_divergence: float
    #: How often both find the same token the likeliest.
    top1_agreement: float


def compare(
    first: LanguageModel,
    second: LanguageModel,
    text: str,
    *,
    max_tokens: int | None = None,
    progress: bool = False,
) -> Comparison:
    """Measure how well two models predict a text, and how far the second is from the first."""
    for role, model in (("first", first), ("second", second)):
        if not isinstance(model, LanguageModel):
            raise InputError(
                f"{role} is a {type(model).__name__}; expected what qnn.llm.load gives"
            )
    most = None if max_tokens is None else whole_number("max_tokens", max_tokens, 2)
    tokens = first.tokenize(text)
    if first.vocabulary != second.vocabulary or tokens != second.tokenize(text):
        raise InputError("the two models have different vocabularies")
    if len(tokens := tokens[:most]) < 2:
        raise InputError(f"the text has {len(tokens)} tokens; expected at least 2")
    opening = first._tokenizer.opening
    length = max(min(WINDOW, first.context, second.context) - len(opening), 2)
    sessions, scores = (first.session(), second.session()), []
    for start in tqdm(range(0, len(tokens), length), disable=None if progress else True):
        window = opening + tokens[start : start + length]
        for session in sessions:
            session.rewind(0)
        for at in range(0, len(window) - 1, CHUNK):
            following = window[at + 1 : at + 1 + CHUNK]
            fed = window[at : at + len(following)]
            p, q = (_log_softmax(session.feed(fed, all_logits=True)) for session in sessions)
            true = (np.arange(len(fed)), following)
            divergence = (np.exp(p) * (p - q)).sum(axis=1)
            scores.append([p[true], q[true], divergence, p.argmax(axis=1) == q.argmax(axis=1)])
    every = np.concatenate(scores, axis=1, dtype=np.float64)
    means = every.mean(axis=1)
    perplexities = np.exp(-means[:2]).tolist()
    return Comparison(every.shape[1], tuple(perplexities), float(means[2]), float(means[3]))


def _log_softmax(logits: Array) -> Array:
    if not np.isfinite(logits).all():
        raise ModelError("a logit is not finite, so a model's weights are damaged")
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
