"""The kernel for reductions along the last axis, with the work around them: softmax, layer norm.

Each reduction is one sweep of the row. A value that a later sweep needs again waits in scratch
memory, so the row is read from its tensor about once, and stays in the first-level cache.
"""

from collections.abc import Callable, Iterator

import attrs

from qnn.codegen.emit import access
from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.arithmetic import combine, widen
from qnn.codegen.emit.blocks import accumulate, reduction_block
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import tilings
from qnn.codegen.llvm.text import Index, Pointer, Vec, splat
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import aligned, ceil_div, merge_axes
from qnn.dtypes import BOOL, INT32
from qnn.ir import Node, Value, dims
from qnn.op import prim
from qnn.op.prim.anchor import neutral

Known = dict[Value, list[Vec]]
#: The last argument says which lanes are new, if the vector has stepped back.
Body = Callable[[Cursor, list[Point], Known, list[Vec], Vec | None], list[Vec]]

#: Longer rows would not stay in cache, so they are recomputed rather than kept.
_MAX_KEPT = 1 << 16
_LONG_SWEEP = 24


@attrs.frozen
class Rows(KernelPlan):
    takes_open_sizes = True

    epilogue: Epilogue
    #: An open row ends in pieces of this many elements, the last of which steps back.
    piece: int

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if (epilogue := task.epilogue) is not None and epilogue.reduces_rows:
            epilogue = epilogue.over(merge_axes(epilogue.views, len(epilogue.shape) - 1))
            *outer, length = epilogue.shape
            elements, rows = dims.product(epilogue.shape), typical(dims.product(outer))
            cycles = typical(elements) / task.isa.lanes * epilogue.cost / 2 + 30 * rows
            calls = [
                Call.of(cls(epilogue, tiling.tile), elements, cycles, when)
                for tiling, when in tilings(length, task.isa.lanes)
            ]
            yield Candidate.only(*calls)

    @property
    def algorithm(self) -> str:
        return "rows"

    def emit(self, frame: Frame) -> None:
        with frame.items(self.epilogue.shape[:-1]) as indices:
            _Row(frame, self, indices).emit()


def _reduces(node: Node) -> bool:
    return isinstance(node.op, prim.Reduce)


class _Row:
    def __init__(self, frame: Frame, plan: Rows, indices: list[Index]) -> None:
        epilogue, self.piece = plan.epilogue, plan.piece
        self.frame, self.fn, self.epilogue, self.indices = frame, frame.fn, epilogue, indices
        self.lanes, self.length = frame.isa.lanes, epilogue.shape[-1]
        #: Values with one element a row, in every lane.
        self.uniform: dict[Value, Vec] = {}
        self.kept: dict[Value, Pointer] = {}
        self.longest = dims.bounds(self.length)[1]
        self.results = {node.outputs[0] for node in epilogue.nodes}

    def emit(self) -> None:
        root, nodes = self.epilogue.root, self.epilogue.nodes
        reductions = [node for node in nodes if _reduces(node)]
        sweeps = [*(node.inputs[0] for node in reductions), root]
        first = [Point((0,) * len(self.epilogue.shape), 1)]
        start = Cursor(self.frame, self.epilogue, self.indices)
        for node in nodes:
            value = node.outputs[0]
            if node in reductions:
                self.uniform[value] = self._reduce(node, sweeps[reductions.index(node) + 1 :])
            elif value.shape[-1:] in ((), (1,)):
                (self.uniform[value],) = start.evaluate(value, first, self._uniforms(1))
        if root in self.uniform:
            view = self.epilogue.views[0]
            base = self.frame.pointer(view, self.indices)
            access.store(self.fn, view, base, first, self.uniform[root], self.lanes)
            return

        def store(cursor: Cursor, points: list[Point], known: Known, *_: object) -> list[Vec]:
            cursor.store(points, known)
            return []

        self._sweep(root, [], store, None, None)

    def _uniforms(self, count: int) -> Known:
        return {value: [vector] * count for value, vector in self.uniform.items()}

    def _behind(self, value: Value, stops: set[Value]) -> set[Value]:
        """The full-length computed values that `value` needs, up to and including `stops`."""
        found: set[Value] = set()
        pending = [value]
        while pending:
            each = pending.pop()
            if each in self.results and each not in found and each.shape[-1:] == (self.length,):
                found.add(each)
                if each not in stops and each.node is not None:
                    pending.extend(each.node.inputs)
        return found

    def _to_keep(self, now: set[Value], later: list[Value]) -> list[Value]:
        """What this sweep computes that later ones start from, unless it is one cheap step."""
        wanted: set[Value] = set()
        pending = list(later)
        seen: set[Value] = set()
        while pending:
            value = pending.pop()
            if value in now:
                wanted.add(value)
            elif value not in seen and value.node is not None and not _reduces(value.node):
                seen.add(value)
                pending.extend(value.node.inputs)
        worthwhile = [
            value
            for value in wanted - set(self.kept)
            if value.dtype != BOOL and len(self._behind(value, set(self.kept))) > 1
        ]
        fits = typical(self.length) <= _MAX_KEPT
        return sorted(worthwhile, key=lambda value: value.serial) if fits else []

    def _reduce(self, node: Node, later: list[Value]) -> Vec:
        fn, op, source = self.fn, node.op, node.inputs[0]
        assert isinstance(op, prim.Reduce)
        empty = splat(neutral(op.kind, op.dtype), op.dtype, self.lanes)

        def add(
            cursor: Cursor, points: list[Point], known: Known, totals: list[Vec], new: Vec | None
        ) -> list[Vec]:
            totals = list(totals)
            for at, x in enumerate(cursor.evaluate(source, points, known)):
                count = points[at].valid
                lanes = [lane if lane < count else self.lanes + lane for lane in range(self.lanes)]
                x = fn.shuffle(widen(fn, x, op.dtype), lanes, empty)
                x = x if new is None else fn.select(new, x, empty)
                totals[at] = combine(fn, op.kind, totals[at], x)
            return totals

        totals = self._sweep(source, later, add, empty, reduction_block(op.kind, op.dtype))
        total = totals[0]
        for other in totals[1:]:
            total = combine(fn, op.kind, total, other)
        distance = self.lanes // 2
        while distance:
            if distance < self.longest:
                swapped = fn.shuffle(total, [lane ^ distance for lane in range(self.lanes)])
                total = combine(fn, op.kind, total, swapped)
            distance //= 2
        return total if self.longest > self.lanes // 2 else fn.shuffle(total, [0] * self.lanes)

    def _sweep(
        self, value: Value, later: list[Value], body: Body, empty: Vec | None, block: int | None
    ) -> list[Vec]:
        fn, lanes = self.fn, self.lanes
        computed = self._behind(value, set(self.kept))
        reread = sorted(computed & set(self.kept), key=lambda each: each.serial)
        keep = self._to_keep(computed, later)
        for each in keep:
            room = (
                aligned(self.length, lanes) if isinstance(self.length, int) else self.length + lanes
            )
            self.kept[each] = self.frame.scratch(room * each.dtype.itemsize)

        def visit(
            column: Index, width: int, totals: list[Vec], new: Vec | None = None
        ) -> list[Vec]:
            cursor = Cursor(self.frame, self.epilogue, [*self.indices, column])
            pieces = row_points(width, lanes)
            points = [Point((*[0] * len(self.indices), start), count) for start, count in pieces]
            known = self._uniforms(len(points))

            def slots(each: Value) -> list[Pointer]:
                base = fn.advance(self.kept[each], column, each.dtype.itemsize)
                return [base.plus(start * each.dtype.itemsize) for start, _ in pieces]

            for each in reread:
                known[each] = [fn.load(slot, each.dtype, lanes, False) for slot in slots(each)]
            for each in keep:
                known[each] = cursor.evaluate(each, points, known)
                for slot, vector in zip(slots(each), known[each], strict=True):
                    fn.store(slot, vector)
            return body(cursor, points, known, totals, new)

        length, vectors = self.length, 2 if len(computed) > _LONG_SWEEP else 4
        if isinstance(length, int):
            vectors = min(vectors, ceil_div(length, lanes))
        elif self.piece < lanes:
            vectors = 1
        width = vectors * lanes
        trips, rest = length // width, length % width
        totals = [] if empty is None else [empty] * vectors

        def trip(index: Index, totals: list[Vec]) -> list[Vec]:
            return visit(fn.times(index, width), width, totals)

        if not isinstance(length, int) and self.piece < lanes:
            trips, rest = 0, length
        totals = accumulate(fn, trips, totals, trip, block) if trips else totals
        if isinstance(rest, int):
            return visit(fn.index(length - rest), rest, totals) if rest else totals
        with fn.loop(ceil_div(rest, self.piece), totals[:1]) as loop:
            start = fn.add(length - rest, fn.times(loop.index, self.piece))
            column = fn.at_most(start, length - self.piece)
            ramp = Vec(f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", INT32, lanes)
            again = fn.spread_index(fn.subtract(start, column), INT32, lanes)
            loop.values = visit(column, self.piece, loop.values, fn.compare("sge", ramp, again))
        return [*loop.values, *totals[1:]]
