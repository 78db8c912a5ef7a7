"""A model's plan as readable text: each distinct kernel plan, then the calls in order."""

import textwrap
from collections.abc import Iterator, Sequence

import attrs

from qnn.codegen.plan.call import Call, KernelPlan, Operand
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.model import ModelPlan
from qnn.codegen.plan.packing import Weights
from qnn.codegen.plan.task import Control, Define, Every, Guard, Repeat, SizeGuard
from qnn.codegen.plan.transaction import Mark
from qnn.codegen.plan.views import Space
from qnn.codegen.target import DotStep


def format_model(model: ModelPlan) -> str:
    calls = model.calls
    numbers = {plan: at for at, plan in enumerate(dict.fromkeys(call.plan for call in calls))}
    head = f"{len(calls)} calls of {len(numbers)} plans, {model.tensor_bytes} bytes of tensors"
    plans = [f"plan {number}: {format_plan(plan)}" for plan, number in numbers.items()]
    return "\n\n".join([head, *plans, "\n".join(_lines(model.steps, numbers))])


def format_plan(plan: KernelPlan) -> str:
    fields = attrs.asdict(plan, recurse=False)  # type: ignore[arg-type]
    return plan.algorithm + _block([f"{name}: {_field(value)}" for name, value in fields.items()])


def _block(lines: Sequence[str]) -> str:
    return "\n" + textwrap.indent("\n".join(lines), "  ")


def _field(value: object) -> str:
    if isinstance(value, Epilogue):
        views = [f"view {at}: {view}" for at, view in enumerate(value.views)]
        extras = [f"extra {at}: {view}" for at, view in enumerate(value.extras)]
        return f"{len(value.nodes)} ops" + _block([*views, *extras, value.listing])
    if isinstance(value, DotStep):
        return f"{value.x} by {value.name} into {value.total}, {value.depth} deep"
    return f"({', '.join(map(_field, value))})" if type(value) is tuple else str(value)


def _lines(steps: Sequence[Call | Control[Call]], numbers: dict[KernelPlan, int]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Control):
            blocks = [_block(list(_lines(block, numbers))) for block in step.blocks]
            yield _heading(step) + "\nelse:".join(blocks)
        else:
            given = ", ".join(f"${at}={_operand(each)}" for at, each in enumerate(step.operands))
            when = f" if {' and '.join(map(str, step.when))}" * bool(step.when)
            yield f"plan {numbers[step.plan]}({given}){when}" + f"  # {step.name}" * bool(step.name)


def _heading(step: Control[Call]) -> str:
    if isinstance(step, SizeGuard):
        return "\n".join(f"fail with {n} unless {each}" for each, n in step.statuses.items())
    test = step.condition and _operand(Operand(step.condition.buffer, step.condition.offset))
    if isinstance(step, Define):
        values = (f"{name} = {test if size is None else size}" for name, size in step.sizes.items())
        return f"{'define' if step.takes_effect else 'make room for'} {', '.join(values)}"
    if isinstance(step, Mark):
        return f"{step.action} the mark at {test}"
    if isinstance(step, Every):
        return f"{step.beat.length} times, every {step.beat.period} from {step.beat.start}:"
    if isinstance(step, Repeat):
        count = "" if step.counter.length is None else f" {step.counter.length}"
        return f"repeat{count}{' backward' * step.counter.reverse}{f' while {test}' * bool(test)}:"
    return f"fail with {step.status} unless {test}" if isinstance(step, Guard) else f"if {test}:"


def _operand(operand: Operand) -> str:
    buffer, offset = operand
    root, moving = buffer.root, f"+{buffer.stride}*i" if buffer.parent else ""
    if isinstance(root, Weights):
        return f"weights:{root.packing.key[:8]}" + f"+{offset}" * bool(offset)
    if root.data is not None:
        return (
            str(root.data) if root.data.ndim == 0 else f"{root.data.dtype}{list(root.data.shape)}"
        )
    if root.space is Space.CALLER:
        return f"io[{root.place}]+{offset}{moving}"
    return f"{root.space.name.lower()}+{root.place + offset}{moving}"
