"""The plan of a guarded product: its strips, its panels of filters, and its packed weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.guarded import cost, weights
from qnn.codegen.kernel.guarded.emitter import Emitter
from qnn.codegen.kernel.guarded.strip import (
    Strip,
    steps_of,
)
from qnn.codegen.kernel.guarded.weights import DEPTH, LIMIT_BYTES, STEPS, TERMS
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, ceil_div
from qnn.dtypes import INT32, UINT8, Array
from qnn.ir import Size, dims

#: Activations whose zero point is no higher are guarded as they are, which is cheaper.
_NEARLY_ZERO = 8
#: uint8 weights mostly come with ReLU6, whose results fill their range and so take short spans.
_AFTER_RELU6 = 1.2


def is_signed(center: Array | None) -> bool:
    """None stands for a zero point that is known only at run time."""
    return center is None or int(center.max()) > _NEARLY_ZERO


@attrs.frozen
class GuardedGemm(KernelPlan):
    takes_open_sizes = True

    strip: Strip
    panels: Tiling[int]
    #: The most pixels in a strip.
    capacity: int
    #: The trips of each loop over a pixel's records, and the bytes by which they move x.
    loops: tuple[tuple[int, Size], ...]
    #: The steps of the last record of each run.
    last_steps: int
    x: View
    #: Shaped (panel, record, block, step, filter, depth).
    w: View
    limits: View
    #: If the records are signed: their centre or each pixel's, and each filter's sum of weights.
    centering: tuple[View, ...]
    #: The list of weights that do not fit int8, if there are any.
    outliers: tuple[View, ...]
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if (center := task.center) is None or (product := product_of(task, copies)) is None:
            return
        w = product.shared_weights()
        if w is None or product.x.dtype != UINT8:
            return
        if (room := weights.room_for_outliers(w.array())) is None:
            return
        if product.run % TERMS and not product.x.may_overread:
            return
        if center.shape not in ((), (dims.product(product.x.shape[:-1]),)):
            return
        pixels, tail = typical(dims.product(product.x.shape[:-1])), product.epilogue.cost
        shape = product.shape._replace(height=1, width=max(pixels, product.shape.width))
        signed = is_signed(None if center.buffer.data is None else center.array())
        risk = _AFTER_RELU6 if room and not signed else 1
        for layout in cost.layouts(isa, shape, signed, tail):
            cycles = risk * layout.cycles * pixels / shape.width
            own = cycles - pixels * shape.filters / isa.lanes * tail / isa.ports
            build = functools.partial(cls._calls, product, center, room, layout, cycles)
            size = typical(product.terms) * shape.filters
            yield Candidate(gemm_cost.with_cold_weights(isa, own, size), build, copies)

    @classmethod
    def _calls(
        cls, product: Product, center: View, room: int, layout: cost.Layout, cycles: float
    ) -> list[Call]:
        strip, w = layout.strip, product.shared_weights()
        assert w is not None
        *taps, run, filters = dims.static(w.shape)
        strides = (*(stride for _, stride in product.taps), TERMS)
        loops = tuple(zip((*taps, ceil_div(run, TERMS)), strides, strict=True))
        (count,) = dims.static([dims.product(trips for trips, _ in loops)])
        width, records = strip.vectors * strip.lanes, Packing(weights.in_records, w)
        panels = Tiling(filters, min(filters, layout.blocks * width))
        shape = (panels.count, count, layout.blocks, STEPS, width, DEPTH)
        packed = Packing(weights.panels, records, (panels, width, strip.signed))
        limits = Packing(weights.limits, records, (run, strip.signed)).view(
            (count, LIMIT_BYTES), UINT8
        )
        centering = (center, Packing(weights.sums, records).view((filters,), INT32))
        even = strip.share(dims.product(product.x.shape[:-1]), layout.capacity)
        plan = cls(
            strip,
            panels,
            even if isinstance(even, int) else layout.capacity,
            loops,
            steps_of((run - 1) % TERMS + 1),
            product.x,
            packed.view(shape, UINT8),
            limits,
            centering if strip.signed else (),
            (Packing(weights.outliers, w, (room,)).view((room, 4), INT32),) if room else (),
            product.epilogue,
        )
        return [Call.of(plan, 2 * dims.product(product.x.shape) * product.terms, cycles)]

    @property
    def algorithm(self) -> str:
        return f"guarded {self.strip.kind} {self.strip.pixels}x{self.panels.tile}"

    @property
    def family(self) -> object:
        return type(self), self.strip.kind

    def emit(self, frame: Frame) -> None:
        Emitter(frame, self).emit()
