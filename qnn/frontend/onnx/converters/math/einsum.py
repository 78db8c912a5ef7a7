"""Einsum, as a chain of matrix products."""

import re
from collections.abc import Collection

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.linear import matrix_product
from qnn.frontend.onnx.converters.math import integers
from qnn.frontend.onnx.layout import Permuted, b, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, broadcast, dims
from qnn.op import nn

#: A tensor, and a label for each of its axes. Those of an ellipsis are "-1", "-2" and so on.
Term = tuple[Permuted, list[str]]

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"the term {text!r} does not fit a tensor of rank {rank}")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _parse(equation: str, operands: list[Permuted]) -> tuple[list[Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(re.fullmatch(_TERM, t) for t in (*texts, right)):
        raise ModelError(f"{equation!r} is not an equation over {len(operands)} operands")
    terms = [(x, _labels(text, x.rank)) for x, text in zip(operands, texts, strict=True)]
    used = [label for _, labels in terms for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(n for n in used if n.isalpha() and used.count(n) == 1))
    hidden = len({label for label in used if not label.isalpha()}) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(wanted).intersection(used)) < len(wanted):
        raise ModelError(f"the result of {equation!r} has a repeated or an unknown label")
    return terms, wanted


def _arranged(term: Term, *groups: list[str]) -> Value:
    return term[0].arranged([term[1].index(label) for group in groups for label in group])


def _simplified(term: Term, needed: Collection[str]) -> Term:
    """Take the diagonal of repeated labels, and sum over those that are not needed."""
    x, labels = term
    while twice := [at for at, label in enumerate(labels) if label in labels[at + 1 :]]:
        pair = twice[0], labels.index(labels[twice[0]], twice[0] + 1)
        others = [at for at in range(x.rank) if at not in pair]
        square = x.arranged([*others, *pair])
        *outer, size, _ = square.shape
        flat = b.reshape(b.reshape(square, (*outer, size, size)), (*outer, size * size))
        x = Permuted.of(b.gather(flat, b.iota(size, INT64) * b.size(size + 1, INT64), -1))
        labels = [labels[at] for at in (*others, pair[0])]
    if gone := [at for at, label in enumerate(labels) if label not in needed]:
        op, data = nn.Sum(map(x.position, gone)), x.stored
        total = integers.reduced("ReduceSum", op, data) if data.dtype.kind in "iu" else op(data)
        x = Permuted(total, x.without(gone))
    return x, [label for label in labels if label in needed]


def _sizes(term: Term, labels: list[str]) -> tuple[Size, ...]:
    return tuple(term[0].shape[term[1].index(label)] for label in labels)


def _contracted(left: Term, right: Term, needed: Collection[str]) -> Term:
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    depths = broadcast(_sizes(left, inner), _sizes(right, inner))

    def matrices(term: Term, own: list[str]) -> Value:
        full = b.broadcast(_arranged(term, batch, own, inner), _sizes(term, batch + own) + depths)
        sizes = dims.product(_sizes(term, own)), dims.product(depths)
        return reshaped(full, (*_sizes(term, batch), *sizes))

    count = len(batch)
    weights = Permuted(matrices(right, columns), (*range(count), count + 1, count))
    product = matrix_product(Permuted.of(matrices(left, rows)), weights)
    shape = (*product.shape[:count], *_sizes(left, rows), *_sizes(right, columns))
    return Permuted.of(b.reshape(product, shape)), batch + rows + columns


@converter("Einsum")
def einsum(call: OnnxNode) -> Permuted:
    (result, *rest), wanted = _parse(call.text("equation"), call.all_laid())
    while rest:
        term = rest.pop(0)
        later = set(wanted).union(*(labels for _, labels in rest))
        left, right = (
            _simplified(result, later | {*term[1]}),
            _simplified(term, later | {*result[1]}),
        )
        result = _contracted(left, right, later)
    x, labels = _simplified(result, wanted)
    return x.transposed([labels.index(label) for label in wanted])
