"""Convolutions and matrix products."""

from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers import conv3d, geometry
from qnn.frontend.onnx.converters.math.arithmetic import arithmetic
from qnn.frontend.onnx.layout import Permuted, b, channels_last, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Op, Value, const, dims
from qnn.op import nn
from qnn.transform.pairing import Moved


def _bias(call: OnnxNode) -> list[Value]:
    return [call.value(2)] if call.has(2) else []


def _of_volumes(call: OnnxNode, op: Op, w: Permuted) -> Permuted:
    x, order = call.laid(0), conv3d.NDHWC
    return Permuted(op(x.arranged(order), w.arranged(order), *_bias(call)), order)


@converter("Conv")
def conv(call: OnnxNode) -> Permuted:
    x, w = call.laid(0), call.laid(1)
    if x.rank == 5:
        return _of_volumes(call, nn.Conv3d(*conv3d.geometry(call, x, w, geometry.read_window)), w)
    window = geometry.read_window(call, x, w)
    op = nn.Conv2d(window.strides, window.padding, window.dilation, call.integer("group", 1))
    return Permuted(op(x.nhwc, w.nhwc, *_bias(call)), channels_last(x.rank))


@converter("ConvTranspose")
def conv_transpose(call: OnnxNode) -> Permuted:
    x, w = call.laid(0), _filters_first(call.laid(1), call.integer("group", 1))
    if x.rank == 5:
        return _of_volumes(call, nn.Conv3dTranspose(*conv3d.geometry(call, x, w, _upsampling)), w)
    return Permuted(_upsampling(call, x, w)(x.nhwc, w.nhwc, *_bias(call)), channels_last(x.rank))


def _upsampling(call: OnnxNode, x: Permuted, w: Permuted) -> nn.Conv2dTranspose:
    size, groups = geometry.kernel_size(call, x, w), call.integer("group", 1)
    strides = geometry.spatial_attribute(call, "strides", x, 1)
    dilation = geometry.spatial_attribute(call, "dilations", x, 1)
    extra = list(geometry.spatial_attribute(call, "output_padding", x, 0))
    padding, mode = list(geometry.explicit_padding(call, x)), geometry.auto_pad(call)
    wanted = call.integers("output_shape", ())[2 - x.rank :]
    image = (1, *x.shape[2:])[-2:]
    for axis in range(2) if wanted or mode.startswith("SAME") else ():
        # What the full result has beyond `strides` times the image.
        total = (size[axis] - 1) * dilation[axis] + 1 + extra[axis] - strides[axis]
        if wanted:
            total += dims.static(image)[axis] * strides[axis]
            total -= geometry.spatial("output_shape", wanted, x, 1)[axis]
        extra[axis] += max(-total, 0) if wanted else 0
        total = max(total, 0)
        padding[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
        padding[axis + 2] = total - padding[axis]
    cuts = (*padding[:2], padding[2] - extra[0], padding[3] - extra[1])
    return nn.Conv2dTranspose(strides, cuts, dilation, groups)


def _filters_first(w: Permuted, groups: int) -> Permuted:
    """Turn the (in, out / groups, ...) weights of a transposed convolution into (out, in / ...)."""
    if w.rank < 3:
        raise ModelError(f"the weights have the shape {w.shape}; expected spatial axes")
    depth, filters, *window = dims.static(w.shape)
    if groups < 1 or depth % groups:
        raise ModelError(f"{depth} input channels do not make {groups} groups")
    if groups == 1:
        return w.transposed((1, 0, *range(2, w.rank)))
    split = w.reshaped((groups, depth // groups, filters, *window))
    swapped = split.transposed((0, 2, 1, *range(3, split.rank)))
    return swapped.reshaped((groups * filters, depth // groups, *window))


def _is_weight(value: Value, depth: int = 3) -> bool:
    """Whether a value is a constant, or one that has been quantized or dequantized."""
    if value.node is None or depth == 0:
        return value.data is not None
    depth -= not isinstance(value.node.op, Moved)
    return all(_is_weight(operand, depth) for operand in value.node.inputs)


def matrix_product(x: Permuted, w: Permuted) -> Value:
    """`numpy.matmul`. A float product with a matrix of weights is a dense layer."""
    if 0 in (x.rank, w.rank):
        raise ModelError("a matrix product does not take scalars")
    is_float = x.stored.dtype.kind == "f"
    if is_float and w.rank == 2 and _is_weight(w.stored):
        return nn.Dense()(x.plain, w.arranged((1, 0)))
    left = x.arranged((None, 0)) if x.rank == 1 else x.plain
    right = w.arranged((0, None)) if w.rank == 1 else w.plain
    if is_float:
        product = nn.MatMul()(left, right)
    else:
        product = b.cast(b.matmul(left, right, dtype=f"i{max(left.dtype.itemsize, 4)}"), left.dtype)
    *batch, rows, columns = product.shape
    return b.reshape(product, (*batch, *[rows] * (x.rank > 1), *[columns] * (w.rank > 1)))


@converter("MatMul")
def matmul(call: OnnxNode) -> Value:
    return matrix_product(call.laid(0), call.laid(1))


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else arithmetic("Mul", x, const(factor, x.dtype))


@converter("Gemm", ignores=("broadcast",))
def gemm(call: OnnxNode) -> Value:
    x = call.laid(0)
    if call.flag("transA") and x.rank > 1:
        x = x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2))
    w = call.laid(1).transposed((1, 0) if call.flag("transB") else (0, 1))
    alpha, beta = call.number("alpha", 1.0), call.number("beta", 1.0)
    bias = call.optional(2)
    is_layer = (alpha, beta) == (1, 1) and x.stored.dtype.kind == "f"
    if is_layer and bias is not None and bias.shape in (w.shape[1:], (1, w.shape[1])):
        return nn.Dense()(x.plain, w.arranged((1, 0)), reshaped(bias, w.shape[1:]))
    product = scaled(matrix_product(x, w), alpha)
    if bias is None or beta == 0:
        return product
    b.broadcast(bias, product.shape)  # refuses a bias that is larger than the product
    return arithmetic("Add", product, scaled(bias, beta))
