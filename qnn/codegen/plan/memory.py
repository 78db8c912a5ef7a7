"""Places buffers in the arena, so that those never live together share memory."""

from collections.abc import Sequence

from qnn.codegen.plan.call import Call
from qnn.codegen.plan.task import Control
from qnn.codegen.plan.views import Buffer, Space, aligned


def lifetimes(steps: Sequence[Call | Control[Call]], always: Buffer) -> dict[Buffer, range]:
    """The moments, counted in steps, at which each arena buffer holds something."""
    spans: dict[Buffer, range] = {}
    now = 0

    def touch(buffers: Sequence[Buffer]) -> None:
        nonlocal now
        for buffer in buffers:
            if buffer.space is Space.ARENA:
                spans[buffer] = range(spans[buffer].start if buffer in spans else now, now + 1)
        now += 1

    def walk(steps: Sequence[Call | Control[Call]]) -> None:
        for step in steps:
            if isinstance(step, Call):
                touch([buffer.root for buffer, _ in step.operands])
            else:
                touch([*step.lasting, *([step.condition.buffer.root] if step.condition else [])])
                for block in step.blocks:
                    walk(block)
                touch(step.lasting)

    touch([always])
    walk(steps)
    touch([always])
    return spans


def place_buffers(spans: dict[Buffer, range]) -> int:
    """Set each buffer's place, largest first, in the lowest gap. Return the arena's size."""
    living: dict[int, list[Buffer]] = {}
    size = 0
    for buffer in sorted(spans, key=lambda buffer: -buffer.size):
        others = {other for moment in spans[buffer] for other in living.get(moment, ())}
        buffer.place = 0
        for other in sorted(others, key=lambda other: other.place):
            if buffer.place + buffer.size <= other.place:
                break
            buffer.place = max(buffer.place, aligned(other.place + other.size))
        for moment in spans[buffer]:
            living.setdefault(moment, []).append(buffer)
        size = max(size, aligned(buffer.place + buffer.size))
    return size
