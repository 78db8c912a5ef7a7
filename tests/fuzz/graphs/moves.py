"""Steps that only move or pick elements, of any type. Each returns the name of its result."""

import numpy as np

from tests.fuzz.graphs.draft import need

ints = np.array


def some_axis(g, x):
    return g.between(-x.rank, x.rank - 1)


def window(g, x):
    """The attributes of a pool or a convolution."""
    need(x.rank in (3, 4))
    sizes = [g.between(1, min(size, 3)) for size in x.shape[2:]]
    pads = [g.between(0, size - 1) for size in sizes * 2] if g.chance(0.5) else [0, 0] * len(sizes)
    return {"kernel_shape": sizes, "pads": pads, "strides": [g.pick(1, 1, 2) for _ in sizes]}


def transpose(g, x):
    return g("Transpose", x, perm=g.rng.permutation(x.rank).tolist())


def reshape(g, x):
    kept = g.between(0, x.rank - 1)
    return g("Reshape", x, ints([0] * kept + g.pick([-1], [1, -1], [-1, 1], [x.fixed(kept), -1])))


def reshape_by_shape(g, x):
    """As exporters write it, with sizes that are computed."""
    sizes = g("Gather", g("Shape", x), g.rng.permutation(x.rank)[: g.between(1, x.rank)])
    return g("Reshape", x, g("Concat", sizes, ints([-1]), axis=0))


def flatten(g, x):
    return g("Flatten", x, axis=g.between(0, x.rank))


def squeeze(g, x):
    axis = some_axis(g, x)
    return g("Squeeze" if x.fixed(axis) == 1 else "Unsqueeze", x, ints([axis]))


def slice_(g, x):
    start, end, step = g.pick((1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-2, 99, 1))
    return g("Slice", x, *(ints([each]) for each in (start, end, some_axis(g, x), step)))


def split(g, x):
    axis = some_axis(g, x)
    need(x.shape[axis] > 1)
    return g.pick(*g("Split", x, axis=axis, num_outputs=2, outputs=2))


def gather(g, x):
    axis = some_axis(g, x)
    indices = g.rng.integers(-x.shape[axis], x.shape[axis], g.pick((), (3,), (2, 2)))
    return g("Gather", x, indices, axis=axis)


def expand(g, x):
    return g(
        "Expand",
        x,
        ints(
            [
                g.between(1, 3) if size == (1,) * len(size) else 1
                for size in zip(*x.shapes, strict=True)
            ]
        ),
    )


def tile(g, x):
    return g("Tile", x, ints([g.pick(1, 1, 2) for _ in x.shape]))


def pad(g, x):
    first = g.pick(0, 2)
    widths = [g.between(0, 1) * (at >= first and size > 1) for at, size in enumerate(x.shape)]
    mode = g.pick("constant", "constant", "reflect", "edge")
    return g("Pad", x, ints(widths + [each * g.between(0, 1) for each in widths]), mode=mode)


def resize(g, x):
    need(x.rank == 4)
    scales = np.float32([1, 1, *(g.pick(0.5, 1, 1.5, 2, 3) for _ in range(2))])
    coordinates = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    nearest = g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    return g(
        "Resize", x, "", scales, coordinate_transformation_mode=coordinates, nearest_mode=nearest
    )


def blocks(g, x):
    need(x.rank == 4)
    if x.fixed(1) % 4:
        return g("SpaceToDepth", x, blocksize=2)
    return g("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))


def max_pool(g, x):
    return g("MaxPool", x, **window(g, x))


def identity(g, x):
    return g("Identity", x)


def concat(g, x):
    return g("Concat", x, g.partner(x), axis=some_axis(g, x))


MOVES = (transpose, transpose, reshape, reshape_by_shape, flatten, squeeze, slice_, split, gather)
MOVES += (expand, tile, pad, resize, blocks, max_pool, identity)


def move(g, x):
    return g.pick(*MOVES)(g, x)


def convolution(g, x):
    """The shape of a convolution's weights, and its attributes."""
    attributes, depth = window(g, x), x.fixed(1)
    need(depth <= 40)
    groups = g.pick(1, 1, depth, 2 - depth % 2)
    filters = groups * (g.pick(1, 4, 7, 16) if groups == 1 else g.between(1, 2))
    if g.chance(0.2):
        attributes["dilations"] = [2] * (x.rank - 2)
    return (filters, depth // groups, *attributes["kernel_shape"]), {**attributes, "group": groups}


def matrix(g, x):
    """The shape of a matrix to multiply x by."""
    need(x.rank > 1 and x.fixed(-1) <= 256)
    return x.shape[-1], g.pick(1, 5, 8, 19, x.shape[-1])
