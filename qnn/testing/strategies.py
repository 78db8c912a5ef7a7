"""Random types, arrays and calls, which favour the edges where kernels go wrong."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from qnn.dtypes import FLOAT32, Array, as_dtype, int_range
from qnn.ir import Op, QType
from qnn.testing.call import Call

#: On both sides of each vector width, so that tiles come out ragged.
_LAST_SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67)


@st.composite
def shapes(draw: st.DrawFn, min_rank: int = 1, max_rank: int = 4) -> tuple[int, ...]:
    """Small shapes whose last axis may fill a vector, or just miss."""
    rank = draw(st.integers(min_rank, max_rank))
    leading = [draw(st.integers(1, 4)) for _ in range(rank - 1)]
    return (*leading, draw(st.sampled_from(_LAST_SIZES))) if rank else ()


@st.composite
def qtypes(
    draw: st.DrawFn,
    dtypes: Sequence[DTypeLike] = ("int8", "uint8"),
    *,
    symmetric: bool = False,
    axis: int | None = None,
    channels: int = 1,
) -> QType:
    """Types whose whole range spans from 1/4 to 64. With `axis`, each channel has its scale."""
    dtype = draw(st.sampled_from(dtypes))
    low, high = int_range(dtype)
    spans = draw(st.lists(st.floats(-2, 6), min_size=channels, max_size=channels))
    scales = (np.exp2(spans) / (high - low + 1)).astype(FLOAT32)
    return QType(dtype, scales, 0 if symmetric else draw(st.integers(low, high)), axis)


@st.composite
def arrays(draw: st.DrawFn, shape: Sequence[int], dtype: DTypeLike | QType) -> Array:
    """Integers over the whole range, one in eight at an edge; or normally distributed floats."""
    storage = dtype.dtype if isinstance(dtype, QType) else as_dtype(dtype)
    random = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    if storage.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if storage.kind == "f":
        return np.asarray(random.normal(0, 2, shape), storage)
    low, high = int_range(storage)
    edges = random.choice(np.array([low, high, 0], storage), shape)
    values = random.integers(low, high, shape, storage, endpoint=True)
    return np.where(random.random(shape) < 1 / 8, edges, values)


@st.composite
def calls(
    draw: st.DrawFn,
    op: type[Op],
    /,
    *,
    arity: int = 1,
    dtypes: Sequence[DTypeLike] = ("int8", "uint8"),
    shape: st.SearchStrategy[tuple[int, ...]] | None = None,
    shared_scale: bool = False,
    symmetric: bool = False,
    broadcast: bool = False,
    **attributes: Any,
) -> Call:
    """Calls of `op` on `arity` operands of one dtype and shape. Integers are quantized.

    Each of `attributes` is a value or a strategy. An `out` attr that is not among them gets a
    `QType` near the range of the reference's result, so that most values do not saturate.
    """
    dtype = as_dtype(draw(st.sampled_from(dtypes)))
    whole = draw(shapes() if shape is None else shape)
    types = [] if dtype.kind == "f" else _qtypes(draw, dtype, arity, symmetric, shared_scale)
    arguments: list[Array | tuple[Array, QType]] = []
    for index in range(arity):
        part = draw(_broadcasting_to(whole)) if broadcast and index else whole
        data = draw(arrays(part, dtype))
        arguments.append((data, types[index]) if types else data)
    drawn = {
        name: draw(given) if isinstance(given, st.SearchStrategy) else given
        for name, given in attributes.items()
    }
    cls: Any = op
    if "out" in drawn or "out" not in attrs.fields_dict(cls):
        return Call.of(cls(**drawn), *arguments)
    trial = QType(dtype if types else "int8", 1.0)
    reals = Call.of(cls(**drawn, out=trial), *arguments).reference()[0]
    out = _covering(reals * draw(st.floats(0.75, 2)), trial.dtype, symmetric)
    return Call.of(cls(**drawn, out=out), *arguments)


def _qtypes(
    draw: st.DrawFn, dtype: DTypeLike, count: int, symmetric: bool, shared_scale: bool
) -> list[QType]:
    types = [draw(qtypes([dtype], symmetric=symmetric)) for _ in range(count)]
    if not shared_scale:
        return types
    return [QType(dtype, types[0].scale, each.zero_point) for each in types]


@st.composite
def _broadcasting_to(draw: st.DrawFn, shape: tuple[int, ...]) -> tuple[int, ...]:
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in kept)


def _covering(reals: Array, dtype: DTypeLike, symmetric: bool) -> QType:
    finite = reals[np.isfinite(reals)]
    least, most = float(finite.min(initial=0)), float(finite.max(initial=0))
    low, high = int_range(dtype)
    span = max(-least, most) / high if symmetric else (most - least) / (high - low)
    scale = float(np.float32(max(span, 2.0**-20)))
    return QType(dtype, scale, 0 if symmetric else min(low + round(-least / scale), high))
