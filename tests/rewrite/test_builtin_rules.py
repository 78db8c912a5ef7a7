"""Each built-in rule on a small graph: what goes in, and what must come out."""

import importlib
import math
import pkgutil

import numpy as np
import pytest

import qnn
from qnn import op as q
from qnn.codegen.passes.ops import Flip, ScaleFloor
from qnn.codegen.passes.ranges import Ranges
from qnn.codegen.passes.refinement import sweep
from qnn.codegen.target import TowardZero
from qnn.export.onnx.preparation import DequantizedLayer
from qnn.export.tflite.builtin import builtin, ints
from qnn.op import nn, prim
from qnn.op.compat.tflite.hybrid import HybridDense
from qnn.op.quantized.layers.linear import Dense
from qnn.rewrite.driver import PASSES, Options
from qnn.transform.pairing import Moved

b = qnn.Builder()
add, sub, mul, div, dense = nn.Add(), nn.Sub(), nn.Mul(), nn.Div(), nn.Dense()
mean = nn.Mean((1,), keepdims=True)
EVEN = qnn.Rounding.FLOAT32_EVEN
Q, COARSE = qnn.QType("int8", 0.5), qnn.QType("int8", 2.0)
W = [[1, 2], [3, 4]]

x = qnn.input("x", (3, 2), "float32")
i = qnn.input("i", (3, 2), "int32")
byte = qnn.input("byte", (3, 2), "int8")
z = qnn.input("z", (3, 2), Q)
image = qnn.input("image", (1, 1, 2, 1), Q)
INPUTS = [x, i, byte, z, image]
#: What `to_float` makes of the last two.
real_z = qnn.input("z", z.shape, "float32")
real_image = qnn.input("image", image.shape, "float32")
wide = b.cast(byte, "int32")


def f(data):
    return qnn.const(data, "float32")


def quantize(value, qtype=Q):
    return q.quantize(value, qtype, rounding=EVEN)


layer = dense(x, f(W), f([5, 6]))
weights = qnn.const(W, Q)
sums = q.dense(z, weights)
reals = q.dequantize(z)
centered = sub(x, mean(x))
cubic = mul(add(x, mul(nn.Pow()(x, f(3)), f(0.044715))), f(math.sqrt(2 / math.pi)))
# exp(0) is half a step of 2.0, so a runtime could round it either way.
exponentials = np.clip(np.rint(np.exp(np.arange(-128, 128) * 0.5) / 2), -128, 127)

#: By pass and rule.
_ON_BUILTINS = ("fuse_activation", "merge_reshapes", "reorder_weights", "split_unit_clip")
cube = b.reshape(b.slice(z, 0, 0, 2), (1, 2, 2))


def flattened_into(value, row):
    rows = builtin("RESHAPE", qnn.Tensor((1, 4), Q), value, ints([1, 4]))
    return builtin("FULLY_CONNECTED", qnn.Tensor((1, 1), Q), rows, qnn.const([row], Q), ints([0]))


nibbles = qnn.const([[1, 2], [3, -4]], qnn.QType("int4", [[0.5], [-2]], axis=1, block=16))
square, turned = b.slice(x, 0, 0, 2), b.transpose(x, (1, 0))
product = nn.MatMul()(square, turned)

CASES = {
    "attention": {
        "find_attention": (
            nn.MatMul()(nn.Softmax()(add(f([0, 1, 2]), div(product, f(64)))), x),
            nn.Attention(1 / 64)(square, b.transpose(turned, (1, 0)), x, f([0, 1, 2])),
        )
    },
    "open_attention": {
        "open_attention": (
            nn.Attention(0.25)(square, x, x),
            nn.MatMul()(nn.Softmax()(mul(product, f(0.25))), x),
        )
    },
    "keep_packed": {
        "packed_dense": (
            dense(x, q.dequantize(nibbles)),
            q.blocked_dense(x, nibbles, x_block=None),
        ),
        "packed_gather": (q.gather(q.dequantize(nibbles), [1]), q.blocked_gather(nibbles, [1])),
    },
    "fold_layers": {
        "fold_scale": (mul(f([2, 3]), layer), dense(x, f([[2, 4], [9, 12]]), f([10, 18]))),
        "fold_shift": (sub(layer, f([1, 3])), dense(x, f(W), f([4, 3]))),
        "fold_negation": (sub(f(1), layer), dense(x, f(-np.array(W)), f([-4, -5]))),
        "fold_batch_norm": (
            nn.BatchNorm(0.0)(layer, f([4, 1]), f([1, 1]), f([1, 2]), f([4, 4])),
            dense(x, f([[2, 4], [1.5, 2]]), f([9, 3])),
        ),
    },
    "open_composites": {
        "open_composite": (
            nn.GatherND()(x, qnn.const([[2]])),
            b.gather(x, b.reshape(b.slice(qnn.const([[2]]), 1, 0, 1), (1,)), 0),
        )
    },
    "idioms": {
        "gelu_by_erf": (
            mul(mul(x, f(0.5)), add(nn.Erf()(div(x, f(math.sqrt(2)))), f(1))),
            nn.Gelu()(x),
        ),
        "gelu_by_tanh": (
            mul(f(0.5), mul(add(f(1), nn.Tanh()(cubic)), x)),
            nn.Gelu(approximate=True)(x),
        ),
        "layer_norm": (
            div(centered, nn.Sqrt()(add(mean(nn.Square()(centered)), f(0.25)))),
            nn.LayerNorm((1,), 0.25)(x),
        ),
        "affine_layer_norm": (
            add(f([3, 4]), mul(nn.LayerNorm()(x), f([1, 2]))),
            nn.LayerNorm()(x, f([1, 2]), f([3, 4])),
        ),
    },
    "merge_quantizes": {
        "merge_twins": (q.add(quantize(x), quantize(x), Q), q.add(*[quantize(x)] * 2, Q)),
    },
    "join_biases": {
        "join_bias": (add(f([5, 6]), dense(reals, f(W))), dense(reals, f(W), f([5, 6]))),
    },
    "qdq": {
        "drop_mark": (nn.Relu()(Moved(operator="Reshape")(x)), nn.Relu()(x)),
        "quantize_constant": (quantize(f([1, 2.25])), qnn.const([2, 4], Q)),
        "cancel_pair": (q.relu(quantize(reals)), q.relu(z)),
        "integer_form": (dense(reals, q.dequantize(weights)), q.dequantize(sums)),
    },
    "simplify": {
        "merge_reshapes": (b.reshape(b.reshape(x, (6,)), (2, 3)), b.reshape(x, (2, 3))),
        "merge_transposes": (b.abs(b.transpose(b.transpose(x, (1, 0)), (1, 0))), b.abs(x)),
        "drop_idle_op": (b.abs(prim.Broadcast((3, 2))(x)), b.abs(x)),
        "drop_neutral_operand": (b.abs(i * 1 + 0), b.abs(i)),
        "compute_before_reshape": (b.reshape(i * i, (6,)) + 2, b.reshape(i * i + 2, (6,))),
    },
    "merge_rescales": {
        "merge_into_producer": (
            q.requantize(q.add(z, z, COARSE), Q),
            q.add(z, z, Q),
        ),
    },
    "dequantize_weights": {
        "hybrid_as_float": (HybridDense()(x, weights), dense(x, f([[0.5, 1], [1.5, 2]]))),
    },
    "fold_constants": {
        "compute_constant": (add(x, mul(f([1, 2]), f(3))), add(x, f([3, 6]))),
    },
    "to_float": {
        "drop_conversion": (nn.Relu()(reals), nn.Relu()(real_z)),
        "scale_bias": (
            q.dense(z, weights, qnn.const([4, 8], "int32")),
            dense(real_z, f([[0.5, 1], [1.5, 2]]), f([1, 2])),
        ),
        "scale_border": (
            prim.Pad(((0, 1), (0, 0)))(z, qnn.const(3, "int8")),
            prim.Pad(((0, 1), (0, 0)))(real_z, f(1.5)),
        ),
        "scale_by_beta": (q.softmax(z, Q, beta=2.0), nn.Softmax()(mul(real_z, f(2)))),
        "resize_floats": (
            q.resize(image, (1, 4)),
            nn.Resize((1, 1, 4, 1), "asymmetric")(real_image),
        ),
        "float_op": (q.add(z, z, Q), add(real_z, real_z)),
    },
    "guard_floats": {
        "tabulate_function": (
            quantize(nn.Exp()(reals), COARSE),
            q.lookup(z, qnn.const(exponentials, COARSE)),
        ),
        "bar_fusion": (
            quantize(add(reals, x)),
            quantize(nn.Maximum()(add(reals, x), f(-np.inf))),
        ),
    },
    "merge_tflite_operators": {
        "fuse_activation": (
            builtin("RELU6", z, builtin("ADD", z, z, z, fused_activation_function=0)),
            builtin("ADD", z, z, z, fused_activation_function=3),
        ),
        "merge_reshapes": (
            builtin("RESHAPE", image, builtin("RESHAPE", x, z, ints([6])), ints([2])),
            builtin("RESHAPE", image, z, ints([2])),
        ),
        "split_unit_clip": (
            builtin("RELU_N1_TO_1", z, z),
            builtin("MINIMUM", z, builtin("MAXIMUM", z, z, qnn.const(-2, Q)), qnn.const(2, Q)),
        ),
        "reorder_weights": (
            flattened_into(builtin("TRANSPOSE", cube, cube, ints([0, 2, 1])), [0, 1, 2, 3]),
            flattened_into(cube, [0, 2, 1, 3]),
        ),
        "drop_identity": (q.relu(prim.Identity(Q)(b.raw(z))), q.relu(z)),
    },
    "join_requantizes": {"join_requantize": (q.requantize(sums, Q), Dense(out=Q)(z, weights))},
    "join_layers": {
        "join_dequantize": (q.dequantize(sums), DequantizedLayer(Dense())(z, weights)),
    },
    "normalize_integers": {
        "drop_cast": (b.abs(prim.Cast(i.dtype)(i)), b.abs(i)),
        "clamp_as_integers": (
            b.cast(b.round(b.min(b.cast(wide, "float32") * 0.5, 6.0), "even"), "int32"),
            b.min(b.cast(b.round(b.cast(wide, "float32") * 0.5, "even"), "int32"), 6),
        ),
        "merge_casts": (b.cast(b.cast(byte, "int16"), "int32"), wide),
        "flip_before_narrowing": (
            Flip()(b.cast(wide >> 1, "int8")),
            b.cast((wide >> 1) + 128, "uint8"),
        ),
        "drop_idle_limit": (b.min(wide, 127), wide),
        "compute_in_32_bits": (b.cast(byte, "int64") + 5, b.cast(wide + 5, "int64")),
        "subtract_by_adding": (i - 3, i + -3),
        "drop_zero": (b.abs(i + 0), b.abs(i)),
        "merge_offsets": (i + 3 + 4, i + 7),
        "add_before_limit": (b.min(wide, 5) + 2, b.min(wide + 2, 7)),
        "add_to_accumulator": (i + wide + 2, i + 2 + wide),
        "limit_before_narrowing": (
            b.max(b.cast(wide >> 1, "int8"), 0),
            b.cast(b.max(wide >> 1, 0), "int8"),
        ),
        "merge_limits": (b.min(b.min(i, 9), 5), b.min(i, 5)),
        "floor_before_ceiling": (b.max(b.min(i, 9), 5), b.min(b.max(i, 5), 9)),
        "halve_shift": (b.mulh_round(wide << 4, 2**30), wide << 3),
        "round_twice_in_32_bits": (
            b.shr_round((b.cast(i >> 9, "int64") * (2**30 + 1) + 2**29) >> 30, 2),
            b.cast(b.shr_round(b.mulh_round(i >> 9 << 1, 2**30 + 1), 2), "int64"),
        ),
    },
    "cheapen_rescales": {
        "cheapen_rescale": (
            b.max(b.shr_round(b.mulh_round(wide, 2**30 + 1), 2), 0),
            b.max(
                ScaleFloor(False)(
                    wide,
                    b.const(2**30 + 1, "int32"),
                    b.const(2**30 + 2**32, "int64"),
                    b.const(1, "int32"),
                ),
                0,
            ),
        ),
    },
}
#: These run on one kernel's arithmetic, not on a graph.
REFINEMENTS = ("normalize_integers", "cheapen_rescales")


def listing(value):
    """The computation of a value, without names but for the inputs'."""
    graph = qnn.Graph(sources_of(value), [value])

    def tree(value):
        if value.node is not None:
            return value.node.op, [tree(each) for each in value.node.inputs]
        return value.type, value.name if value.data is None else value.data.tolist()

    return tree(graph.outputs[0]), len(graph.nodes)


def sources_of(value):
    if value.node is None:
        return [value] if value.data is None else []
    return list(
        dict.fromkeys(each for operand in value.node.inputs for each in sources_of(operand))
    )


def computed(value):
    generator = np.random.default_rng(0)
    arrays = [generator.integers(-20, 20, each.shape).astype(each.dtype) for each in INPUTS]
    return qnn.interpret(qnn.Graph(INPUTS, [value]), *arrays)


def short_name(rule):
    return rule.rpartition(".")[2]


@pytest.mark.parametrize(("stage", "name"), [(s, name) for s in CASES for name in CASES[s]])
def test_before_and_after(stage, name):
    before, after = CASES[stage][name]
    attempts = []
    options = Options(lossy=True, trace=attempts.append)
    if stage in REFINEMENTS:
        result = sweep(PASSES[stage], before, Ranges(), TowardZero.UNAVAILABLE, options)
    else:
        (result,) = PASSES[stage](qnn.Graph(INPUTS, [before]), options).outputs
    assert name in [short_name(each.rule) for each in attempts if each.declined is None]
    assert listing(result) == listing(after)
    exact = all(rule.exact for rule in PASSES[stage].rules if short_name(rule.name) == name)
    # The exporters' own ops have no lowering, and so cannot be run.
    if exact and name not in ("join_dequantize", *_ON_BUILTINS):
        rounding = 1e-5 if before.dtype.kind == "f" else 0
        np.testing.assert_allclose(computed(result), computed(before), rounding, rounding)


def test_every_built_in_rule_has_a_case():
    for module in pkgutil.walk_packages(qnn.__path__, "qnn."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    rules = {(name, rule.name) for name, each in PASSES.items() for rule in each.rules}
    built_in = {(stage, short_name(rule)) for stage, rule in rules if rule.startswith("qnn.")}
    assert built_in == {(stage, name) for stage in CASES for name in CASES[stage]}
