"""The registry of quantized forms: for each float op, the integer ops that do its work.

The quantizer and QDQ recognition both build with it. The way back is `Op.in_float`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import attrs

from qnn import plugins
from qnn.dtypes import FLOAT32
from qnn.errors import GraphError
from qnn.ir import Op, QType, Tensor, Value
from qnn.op import runtimes
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import Function, op_class
from qnn.op.nn.base import Unary
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Dequantize
from qnn.op.rounding import Rounding

#: When the quantizer gives an op integers:
#: - "costly": always;
#: - "cheap": where that saves a conversion;
#: - "shared": as "cheap", and its operands and its result then have one type;
#: - "fragile": only as a component of a lowered op, since 8 bits are known to ruin it.
Role: TypeAlias = Literal["costly", "cheap", "shared", "fragile"]
Answer: TypeAlias = Value | Declined


@attrs.frozen(kw_only=True)
class FormBuilder(Builder):
    """The `b` that a form is handed: a builder that knows the place where the op stands."""

    arithmetic: str
    #: The type that the result is then quantized to, or None if it is read as floats.
    goal: QType | None
    #: The pairs around the op are a file's, whose runtime the result must agree with.
    recognizing: bool = False

    @property
    def out(self) -> QType:
        if self.goal is None:
            raise GraphError("its result is not quantized, or not by all that read it")
        return self.goal

    @property
    def rounding(self) -> Rounding:
        return runtimes.rounding_of(self.arithmetic)


@attrs.frozen
class Form:
    function: Callable[..., Any]
    arithmetic: str | None
    role: Role
    any_operands: bool


_FORMS = plugins.Registry[Form]()


def quantized_form(
    *ops: type[Op] | str,
    arithmetic: str | None = None,
    role: Role = "cheap",
    any_operands: bool = False,
) -> Callable[[Function], Function]:
    """Register `function(b, op, *operands)`, which does the work of these float ops on integers.

    Each float operand arrives as 8- or 16-bit integers with one scale. With `any_operands` it
    arrives as whatever integers stand behind it, or else as floats. A later form is tried before an
    earlier one, and falls back on it by declining.
    """
    classes = [op_class("quantized_form", op) for op in ops]
    if not classes:
        raise GraphError("quantized_form: takes one op class or more")
    runtimes.check_arithmetic("quantized_form", arithmetic)
    if role not in get_args(Role):
        known = ", ".join(get_args(Role))
        raise GraphError(f"quantized_form: role is {role!r}; expected one of {known}")

    def register(function: Function) -> Function:
        for cls in classes:
            _FORMS.add(cls, Form(function, arithmetic, role, any_operands), function)
        return function

    return register


remove_form = _FORMS.remove


def forms_of(op: Op, arithmetic: str) -> list[Form]:
    """The forms to try, in order."""
    return [form for form in _FORMS.find(type(op)) if runtimes.covers(form.arithmetic, arithmetic)]


def role_of(op: Op, arithmetic: str) -> Role | None:
    return next((form.role for form in forms_of(op, arithmetic)), None)


def is_activation_function(op: Op) -> bool:
    """Whether a function of one float is fit to run between quantized tensors."""
    return isinstance(op, Unary) and any(form.role == "cheap" for form in _FORMS.find(type(op)))


def stored(x: Value) -> Value | None:
    """The integers that `x` was dequantized from, unless they have blocks."""
    source = x.node.inputs[0] if x.node and isinstance(x.node.op, Dequantize) else None
    return source if source and source.qtype and not source.qtype.block else None


def are_activations(*values: Value) -> bool:
    """Whether each has 8 or 16 bits, and one scale."""
    return all(x.qtype and x.dtype in NARROW and not x.qtype.channels for x in values)


def apply_form(b: FormBuilder, op: Op, operands: Sequence[Value]) -> Answer:
    """The result, quantized or float, of the first form that applies to these float operands."""
    given = [stored(x) or x for x in operands]
    plain = are_activations(*(x for x in given if x.qtype or x.dtype.kind == "f"))
    reasons = []
    for form in forms_of(op, b.arithmetic):
        answer = b.decline("its operands are not all of 8 or 16 bits, with one scale")
        try:
            answer = form.function(b, op, *given) if plain or form.any_operands else answer
        except GraphError as error:
            answer = b.decline(str(error))
        if not isinstance(answer, Declined):
            return _checked(form, op, operands, answer)
        reasons.append(answer.reason)
    return b.decline("; ".join(dict.fromkeys(reasons)) or "it has no quantized form")


def _checked(form: Form, op: Op, operands: Sequence[Value], answer: object) -> Value:
    wanted = op.infer(*(x.type for x in operands))
    if isinstance(answer, Value) and wanted == Tensor(
        answer.shape, FLOAT32 if answer.qtype else answer.dtype
    ):
        return answer
    name = f"{form.function.__module__}.{form.function.__qualname__}"
    raise GraphError(
        f"the quantized form {name} of {op.name} returned {answer!r}; "
        f"expected b.decline(reason), or a quantized value in the place of {wanted}"
    )
