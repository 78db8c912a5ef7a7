"""Fits a bundle into a budget of RAM, part of which is known only once the code is compiled."""

from collections.abc import Callable

from qnn.codegen.aot import footprint
from qnn.codegen.aot.bundle import Bundle
from qnn.codegen.program import StepInfo
from qnn.errors import LimitError


def within(ram: int, make: Callable[[int], Bundle]) -> Bundle:
    """`make` gives the fastest bundle whose tensors fit a limit, or else the smallest."""
    limit = ram
    while True:
        bundle = make(limit)
        tensors, state = bundle.program.tensor_bytes, bundle.program.initial_state.size
        needed = bundle.arena_bytes + state + (footprint.stack_bytes(bundle) or 0)
        if needed <= ram:
            return bundle
        if tensors > limit or bundle.bounds:
            raise LimitError(
                f"the model does not fit in {ram} bytes of RAM; "
                f"the least that it can take is {needed}{_peak(bundle)}"
            )
        limit = tensors - (needed - ram)


def _peak(bundle: Bundle) -> str:
    def weight(step: StepInfo) -> tuple[int, int]:
        return bundle.most(step.arena_bytes), bundle.most(step.operations)

    step = max(bundle.program.steps, key=weight, default=None)
    return f", with the peak at the layer {step.name!r} ({step.algorithm})" if step else ""
