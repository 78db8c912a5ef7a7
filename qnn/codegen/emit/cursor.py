"""Evaluates an epilogue on the vectors of one tile, and stores the results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from qnn import dtypes
from qnn.codegen.emit import access
from qnn.codegen.emit.access import Point
from qnn.codegen.emit.arithmetic import Arithmetic, combine, widen
from qnn.codegen.emit.blocks import accumulate, reduction_block
from qnn.codegen.emit.frame import Frame
from qnn.codegen.llvm.text import Index, Pointer, Vec, like, splat
from qnn.codegen.passes.ops import ScaleTrunc
from qnn.codegen.passes.refinement import split_clamp
from qnn.codegen.plan.epilogue import Epilogue, Indexed, Narrowing, Pooled, Read, Scalar, Table
from qnn.codegen.plan.views import View, ceil_div
from qnn.dtypes import BOOL, INT8, INT32, INT64, UINT8, DType
from qnn.ir import Node, Size, Value, dims
from qnn.op import prim
from qnn.op.prim.anchor import neutral
from qnn.transform.simplification import producer

#: Vectors, one for each point, of the values that are already computed.
Known = Mapping[Value, Sequence[Vec]]

_BUNDLE = 4
#: An epilogue this costly is a long chain of latencies, which only more vectors at once hide.
_LONG, _LONG_BUNDLE = 24, 10
_MAX_UNROLLED_TAPS = 9


class Cursor:
    """An epilogue at the given indices of its views. Points count from there."""

    def __init__(
        self, frame: Frame, epilogue: Epilogue, indices: Sequence[Index], lanes: int = 0
    ) -> None:
        self.frame, self.fn, self.epilogue = frame, frame.fn, epilogue
        self.lanes = lanes or frame.isa.lanes
        self._indices = indices
        self._arithmetic = Arithmetic(frame.fn, frame.isa)

    def starts(self, points: Sequence[Point], dtype: DType) -> list[Vec]:
        """What the accumulators start from."""
        start = self.epilogue.start
        if start is None:
            return [splat(0, dtype, self.lanes)] * len(points)
        return self.evaluate(start, points)

    def preload(self, points: Sequence[Point]) -> None:
        """Load what all pixels share, for the cursors of a loop over them that follows."""
        for value, leaf in self.epilogue.leaves.items():
            if isinstance(leaf, Scalar) or self.epilogue.is_same_for_all_pixels(value):
                self._leaf(value, points)

    def finish(self, points: Sequence[Point], totals: Sequence[Vec]) -> None:
        """Run the accumulators through the epilogue, and store them."""
        assert self.epilogue.accumulator is not None
        self.store(points, {self.epilogue.accumulator: totals})

    def finish_from_zero(self, points: Sequence[Point], sums: Sequence[Vec]) -> None:
        """Like `finish`, for sums that did not begin at `starts`."""
        if self.epilogue.start is not None:
            pairs = zip(sums, self.starts(points, sums[0].dtype), strict=True)
            sums = [self.fn.arithmetic("add", *pair) for pair in pairs]
        self.finish(points, sums)

    def store(self, points: Sequence[Point], known: Known | None = None) -> None:
        view = self.epilogue.views[0]
        base = self.frame.pointer(view, self._indices)
        narrowing = self.epilogue.narrowing if self.frame.isa.narrows_together else None
        size = _BUNDLE if narrowing is None else 4 // view.dtype.itemsize
        if narrowing is None and self.epilogue.cost > _LONG:
            size = ceil_div(len(points), ceil_div(len(points), _LONG_BUNDLE))
        interleaved = not view.has_dense_rows and view.strides[-1] == len(points)
        size = len(points) if interleaved and (narrowing is None or len(points) > size) else size
        for first in range(0, len(points), size):
            bundle = points[first : first + size]
            given = {value: each[first : first + size] for value, each in (known or {}).items()}
            if narrowing is not None and size * view.dtype.itemsize <= 4:
                packed = self._packed(narrowing, bundle, given)
                access.store(self.fn, view, base, bundle, packed, self.lanes)
                continue
            results = self.evaluate(self.epilogue.root, bundle, given)
            if interleaved:
                access.store(self.fn, view, base, bundle, self.fn.concat(results), self.lanes)
                continue
            for point, result in zip(bundle, results, strict=True):
                access.store(self.fn, view, base, [point], result, self.lanes)

    def _packed(self, narrowing: Narrowing, points: Sequence[Point], known: Known) -> Vec:
        """Narrow several vectors together, and only then clamp them, in one instruction each."""
        fn, dtype, (wide, inner, low, high) = self.fn, self.epilogue.root.dtype, narrowing
        half_clamped = wide.node is not None and wide.node.inputs[0] in known and inner not in known
        if wide in known or half_clamped:  # going back to `inner` would redo work
            inner, low, high = wide, None, None
        packed = self.frame.isa.narrow(fn, self.evaluate(inner, points, known), dtype)
        if low is not None:
            packed = fn.maximum(packed, self._scalar(low, packed.lanes))
        if high is not None:
            packed = fn.minimum(packed, self._scalar(high, packed.lanes))
        return packed

    def evaluate(
        self, value: Value, points: Sequence[Point], known: Known | None = None
    ) -> list[Vec]:
        values = dict(known or {})

        def get(each: Value) -> Sequence[Vec]:
            if each not in values:
                values[each] = self._leaf(each, points) if each.node is None else compute(each.node)
            return values[each]

        def compute(node: Node) -> list[Vec]:
            self.frame.toward_zero |= isinstance(node.op, ScaleTrunc) and node.op.by_mode
            if isinstance(node.op, prim.Lut):
                together = self._look_up_bytes(node, get)
                return together or [self._look_up(node, index) for index in get(node.inputs[0])]
            rows, proof = zip(*map(get, node.inputs), strict=True), self.epilogue.proofs[node]
            return [self._arithmetic.emit(node, list(row), proof) for row in rows]

        return list(get(value))

    def _leaf(self, value: Value, points: Sequence[Point]) -> list[Vec]:
        leaf = self.epilogue.leaves.get(value)
        if isinstance(leaf, Read):
            view = self.epilogue.views[leaf.view]
            base = self.frame.pointer(view, self._indices)
            block = access.load_block(self.fn, view, base, points, self.lanes)
            return block or [self._read(leaf.view, point) for point in points]
        if isinstance(leaf, Indexed):
            return [self._gather(leaf, point) for point in points]
        if isinstance(leaf, Pooled):
            return self._pool(leaf, points, value.dtype)
        return [self._scalar(value, self.lanes)] * len(points)

    def _scalar(self, value: Value, lanes: int) -> Vec:
        if value.data is not None:
            return splat(value.data.item(), value.dtype, lanes)
        return self.fn.load_splat(self.frame.pointer(self._extra(value)), value.dtype, lanes)

    def _extra(self, value: Value) -> View:
        leaf = self.epilogue.leaves[value]
        assert isinstance(leaf, Scalar | Table)
        return self.epilogue.extras[leaf.extra]

    def _place(self, index: int, point: Point) -> tuple[View, Pointer]:
        view = self.epilogue.views[index]
        return view, self.frame.pointer(view, self._indices).plus(point.distance(view))

    def _read(self, index: int, point: Point) -> Vec:
        return access.load(self.fn, *self._place(index, point), point.valid, self.lanes)

    def _look_up_bytes(self, node: Node, get: Callable[[Value], Sequence[Vec]]) -> list[Vec] | None:
        fn, isa, table = self.fn, self.frame.isa, self._extra(node.inputs[1])
        fits = table.shape == (256,) and table.dtype in (INT8, UINT8) and table.has_dense_rows
        if not fits or (node.inputs[0].dtype, self.lanes) != (INT32, isa.lanes):
            return None
        # Narrowing saturates, and so does the work of a clamp to the table's ends.
        inner, low, high = split_clamp(node.inputs[0])
        indices, found = get(inner if low <= 0 and high >= 255 else node.inputs[0]), []
        if len(indices) == 1:
            return None
        groups = [indices[first : first + _BUNDLE] for first in range(0, len(indices), _BUNDLE)]
        for index in [isa.narrow(fn, group, UINT8) for group in groups]:
            bytes_ = isa.look_up_bytes(fn, self.frame.pointer(table), index, table.dtype)
            if bytes_ is None:
                return None
            starts = range(0, bytes_.lanes, self.lanes)
            found += [fn.shuffle(bytes_, range(start, start + self.lanes)) for start in starts]
        return found[: len(indices)]

    def _look_up(self, node: Node, index: Vec) -> Vec:
        fn, table = self.fn, self._extra(node.inputs[1])
        (size,) = table.shape
        # Lanes that do not count may hold any index, so only the dtype can spare the clamp.
        source, most = producer(node.inputs[0], prim.Cast), dtypes.qmax(index.dtype)
        is_byte = source and source.inputs[0].dtype == UINT8 and index.dtype != INT8
        if not isinstance(size, int):
            index = fn.resize(fn.clamp(index, 0, min(most, dtypes.qmax(INT32))), INT32)
            index = fn.minimum(index, fn.spread_index(size - 1, INT32, index.lanes))
        elif not (is_byte and size >= 256):
            index = fn.clamp(index, 0, min(size - 1, most))
        index, base = fn.resize(index, INT32), self.frame.pointer(table)
        dtype = UINT8 if table.dtype == BOOL else table.dtype
        if table.may_overread and table.has_dense_rows and isinstance(size, int):
            found = self.frame.isa.look_up(fn, base, size, index, dtype)
        else:
            offsets = self._scaled(index, table.strides[0] * dtype.itemsize)
            found = self.frame.isa.gather(fn, base, offsets, dtype)
        return self.fn.compare("ne", found, 0) if table.dtype == BOOL else found

    def _scaled(self, x: Vec, by: Size) -> Vec:
        return self.fn.binary("mul", x, self.fn.spread_index(by, x.dtype, x.lanes))

    def _gather(self, leaf: Indexed, point: Point) -> Vec:
        fn = self.fn
        view, base = self._place(leaf.view, point)
        indices, at = self._place(leaf.indices, point)
        uniform = indices.strides[-1] == 0 or point.valid == 1
        count = 1 if uniform else point.valid
        index = access.load(fn, indices, at, count, count)
        index = fn.resize(index, INT64 if index.dtype.itemsize == 8 else fn.index_dtype)
        if leaf.error is not None:
            outside = fn.compare("uge", index, fn.spread_index(leaf.size, index.dtype, count))
            status, code = (self.epilogue.extras[extra] for extra in leaf.error)
            with fn.when(fn.call_scalar("i1", f"llvm.vector.reduce.or.v{count}i1", outside)):
                fn.store(self.frame.pointer(status), fn.load(self.frame.pointer(code), INT32, 1))
            index = fn.select(outside, like(index, 0), index)
        index, width = fn.resize(index, fn.index_dtype), view.dtype.itemsize
        if uniform:
            row = fn.advance(base, fn.extract(index, 0), leaf.stride * width)
            return access.load(fn, view, row, point.valid, self.lanes)
        across = view.strides[-1] * width
        step = across if isinstance(across, int) else 1
        places = ", ".join(f"{fn.index_type} {lane * step}" for lane in range(count))
        ramp = index._replace(ref=f"<{places}>")
        ramp = ramp if isinstance(across, int) else self._scaled(ramp, across)
        offsets = fn.binary("add", self._scaled(index, leaf.stride * width), ramp)
        found = self.frame.isa.gather(
            fn, base, offsets, UINT8 if view.dtype == BOOL else view.dtype
        )
        found = fn.shuffle(found, [min(lane, count - 1) for lane in range(self.lanes)])
        return fn.compare("ne", found, 0) if view.dtype == BOOL else found

    def _pool(self, leaf: Pooled, points: Sequence[Point], dtype: DType) -> list[Vec]:
        fn, view = self.fn, self.epilogue.views[leaf.view]

        def over(taps: Sequence[tuple[Size, Size]], base: Pointer, totals: list[Vec]) -> list[Vec]:
            if not taps:
                places = [(base.plus(point.distance(view)), point.valid) for point in points]
                loaded = [widen(fn, access.load(fn, view, *at, self.lanes), dtype) for at in places]
                return [combine(fn, leaf.kind, *pair) for pair in zip(totals, loaded, strict=True)]
            count, stride = taps[0][0], taps[0][1] * view.dtype.itemsize
            total = dims.product(size for size, _ in taps)
            if isinstance(count, int) and isinstance(total, int) and total <= _MAX_UNROLLED_TAPS:
                for tap in range(count):
                    totals = over(taps[1:], base.plus(tap * stride), totals)
                return totals

            def trip(index: Index, totals: list[Vec]) -> list[Vec]:
                return over(taps[1:], fn.advance(base, index, stride), totals)

            block = reduction_block(leaf.kind, dtype, dims.product(size for size, _ in taps[1:]))
            return accumulate(fn, count, totals, trip, block)

        start = splat(neutral(leaf.kind, dtype), dtype, self.lanes)
        return over(leaf.taps, self.frame.pointer(view, self._indices), [start] * len(points))
