"""Drops a copy of one whole buffer into another, by making the two one buffer.

The scheduler copies the operand of every scatter, the next value of every state, and every
loop's carries. Two buffers become one unless either is written while the other is live, or by a
task that reads the other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from qnn.codegen.plan.epilogue import Read
from qnn.codegen.plan.task import Branch, Control, Repeat, Task, flatten
from qnn.codegen.plan.views import Buffer, Space, View
from qnn.ir import dims
from qnn.op import prim

Steps: TypeAlias = Sequence[Task | Control[Task]]

_WRITABLE = (Space.ARENA, Space.STATE)


def without_copies(steps: Steps) -> list[Task | Control[Task]]:
    copies = {task: pair for task in flatten(steps) if (pair := _whole_copy(task))}
    if not copies:
        return list(steps)
    clashes = _Liveness(steps, copies).clashes
    groups = {buffer: [buffer] for pair in copies.values() for buffer in pair}
    # A state's copy is the last, and the one most worth dropping.
    for pair in reversed(copies.values()):
        first, second = sorted((groups[each] for each in pair), key=_is_temporary)
        apart = any(not clashes[each].isdisjoint(second) for each in first)
        if first is not second and _is_temporary(second) and not apart:
            first += second
            groups.update(dict.fromkeys(second, first))
    merged = {buffer: group[0] for buffer, group in groups.items()}
    dropped = {task for task, (source, to) in copies.items() if merged[source] is merged[to]}
    return _Renaming(merged, dropped).steps(steps)


def _is_temporary(group: list[Buffer]) -> bool:
    return group[0].space is Space.ARENA


def _covers(view: View) -> bool:
    """Whether the view holds each byte of its buffer once."""
    pairs = zip(view.shape, view.strides, strict=True)
    sizes = [size for size, stride in pairs if stride != 0]
    fills = dims.product(sizes) * view.dtype.itemsize == view.buffer.size
    return fills and view.buffer.parent is None


def _whole_copy(task: Task) -> tuple[Buffer, Buffer] | None:
    epilogue = task.epilogue
    if task.op or not epilogue or epilogue.nodes or list(epilogue.leaves.values()) != [Read(1)]:
        return None
    destination, source = epilogue.views
    usable = all(view.buffer.space in _WRITABLE and _covers(view) for view in epilogue.views)
    alike = attrs.evolve(source, buffer=destination.buffer).same_elements(destination)
    return (source.buffer, destination.buffer) if usable and alike else None


def _reads(task: Task) -> set[Buffer]:
    inner = (*task.epilogue.views[1:], *task.epilogue.extras) if task.epilogue else ()
    return {view.buffer.root for view in (*task.operands, *inner)}


def _controls(steps: Steps) -> Iterator[Control[Task]]:
    for step in steps:
        if isinstance(step, Control):
            yield step
            for block in step.blocks:
                yield from _controls(block)


class _Liveness:
    """Goes backward through the steps, and notes which of the copies' buffers must stay apart."""

    def __init__(self, steps: Steps, copies: dict[Task, tuple[Buffer, Buffer]]) -> None:
        self.clashes: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._copies = copies
        self._tracked = {buffer for pair in copies.values() for buffer in pair}
        states = {buffer for buffer in self._tracked if buffer.space is Space.STATE}
        #: Nothing is in a buffer before its first write, unless that is in a loop that it outlasts.
        self._first: dict[Buffer, Task | None] = dict.fromkeys(states)
        for control in _controls(steps):
            self._first.update(dict.fromkeys(control.lasting))
        for task in flatten(steps):
            for view in task.results:
                self._first.setdefault(view.buffer.root, task)
        self._before(steps, states)

    def _before(self, steps: Steps, live: set[Buffer]) -> set[Buffer]:
        for step in reversed(steps):
            live = self._task(step, live) if isinstance(step, Task) else self._control(step, live)
        return live

    def _control(self, step: Control[Task], live: set[Buffer]) -> set[Buffer]:
        tested = {step.condition.buffer.root} & self._tracked if step.condition else set()
        if isinstance(step, Branch):
            return tested.union(*(self._before(block, live) for block in step.blocks))
        live = live | tested
        for block in step.blocks:
            while not (needed := self._before(block, live)) <= live:
                live = live | needed
                if not isinstance(step, Repeat):
                    break
        return live

    def _task(self, task: Task, live: set[Buffer]) -> set[Buffer]:
        read, after = _reads(task) & self._tracked, live
        written = {view.buffer.root for view in task.results} & self._tracked
        for buffer in written:
            others = live - read if task in self._copies else live | read | written
            self.clashes[buffer] |= others - {buffer}
            for other in others - {buffer}:
                self.clashes[other].add(buffer)
        for view in task.results:
            whole = _covers(view) and not isinstance(task.op, prim.Pad)
            if whole or self._first[view.buffer.root] is task:
                after = after - {view.buffer.root}
        return after | read


@attrs.frozen
class _Renaming:
    merged: dict[Buffer, Buffer]
    dropped: set[Task]

    def steps(self, steps: Steps) -> list[Task | Control[Task]]:
        kept = (step for step in steps if step not in self.dropped)
        return [self._task(s) if isinstance(s, Task) else self._control(s) for s in kept]

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer.parent is not None and buffer not in self.merged:
            parent = self._buffer(buffer.parent)
            self.merged[buffer] = attrs.evolve(buffer, parent=parent, space=parent.space)
        return self.merged.get(buffer, buffer)

    def _views(self, *views: View) -> tuple[View, ...]:
        return tuple(attrs.evolve(view, buffer=self._buffer(view.buffer)) for view in views)

    def _task(self, task: Task) -> Task:
        if epilogue := task.epilogue:
            views, extras = self._views(*epilogue.views), self._views(*epilogue.extras)
            epilogue = attrs.evolve(epilogue, views=views, extras=extras)
        operands, results = self._views(*task.operands), self._views(*task.results)
        return attrs.evolve(task, operands=operands, results=results, epilogue=epilogue)

    def _control(self, step: Control[Task]) -> Control[Task]:
        return attrs.evolve(
            step,
            blocks=tuple(map(self.steps, step.blocks)),
            condition=step.condition and self._views(step.condition)[0],
            lasting=[self._buffer(buffer) for buffer in step.lasting],
        )
