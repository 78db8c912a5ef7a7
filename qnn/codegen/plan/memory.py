"""Places buffers in the arena, so that those never live together share memory."""

from collections.abc import Sequence

from qnn.codegen.plan.call import Call
from qnn.codegen.plan.task import Control
from qnn.codegen.plan.views import Buffer, Space, aligned
from qnn.ir import dims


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
    living: dict[int, list[range]] = {}
    total = 0
    for size, buffer in sorted(((dims.static([b.size])[0], b) for b in spans), key=lambda x: -x[0]):
        others = {(x.start, x.stop) for moment in spans[buffer] for x in living.get(moment, ())}
        place = 0
        for start, stop in sorted(others):
            if place + size <= start:
                break
            place = max(place, aligned(stop))
        for moment in spans[buffer]:
            living.setdefault(moment, []).append(range(place, place + size))
        buffer.place, total = place, max(total, aligned(place + size))
    return total
