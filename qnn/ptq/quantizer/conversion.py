"""Rebuilds a float graph with the quantized form of each op.

Each integer result is handed on behind a dequantize. The next integer op looks through it, so
only those that a float op or an output reads remain.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array, DType
from qnn.ir import Graph, Node, QType, Tensor, Value, const, dims
from qnn.ir.graph import bodies
from qnn.ir.rewrite import map_bodies, replay, rewrite
from qnn.op import nn, prim
from qnn.op.builder import Declined, qtype_of
from qnn.op.compat.onnxruntime.steps import nearest
from qnn.op.compat.tflite.hybrid import HybridDense
from qnn.op.forms import FormBuilder, apply_form, are_activations, forms_of, stored
from qnn.op.quantized import arithmetic
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Quantize, Requantize, dequantize
from qnn.op.runtimes import rounding_of
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer import unrounded, weights
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.placement import place
from qnn.ptq.quantizer.ranges.activations import ActivationTypes
from qnn.ptq.quantizer.ranges.schema import Schema
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.decomposition import Recurrence
from qnn.ptq.source.layers import input_key, is_embedding, is_layer
from qnn.ptq.source.naming import is_activation, tensor_keys
from qnn.rewrite.driver import Pass
from qnn.rewrite.pipeline import run
from qnn.transform.rescales import MERGE_RESCALES

_AFTER_CONVERSION = (MERGE_RESCALES, Pass("quantized", is_open=True))


class Converter:
    def __init__(
        self,
        prepared: Graph,
        profile: Profile,
        settings: Settings,
        rounder: weights.Rounder | None = None,
    ) -> None:
        self.settings, self.prepared = settings, prepared
        self._rounder = rounder or weights.Rounder()
        self.rounding = rounding_of(settings.arithmetic)
        self.parts = Parts(prepared, profile, settings)
        #: To the ops around it, a layer that scales each token is a float one.
        floats = settings.in_float | settings.per_token
        self.placed = place(self.parts, attrs.evolve(settings, in_float=floats))
        self.types = ActivationTypes(self.parts, self.placed, settings)
        self._results = set(self.parts.graph.results)
        tail = unrounded.after_the_layers(self.parts) if settings.float_outputs else set()
        #: What reaches an output through no further layer.
        self._final = {x for node in tail if node not in self.placed for x in node.inputs}
        self._final.update(self.parts.graph.outputs if settings.float_outputs else ())
        self._converted: dict[tuple[Value, QType], Value] = {}

    def convert(self) -> Graph:
        # Many of TFLite's kernels cannot give another type, so no rescale merges into them.
        passes = _AFTER_CONVERSION[self.settings.integers_only :]
        return run(passes, rewrite(self.parts.graph, self.rule), lossy=True)

    def rule(self, node: Node, operands: Sequence[Value]) -> list[Value] | None:
        if isinstance(node.op, nn.ArgMax | nn.ArgMin) and self.settings.integers_only:
            return [node.op(stored(operands[0]) or operands[0])]
        if bodies(node.op) and not isinstance(node.op, Recurrence):
            return list(map_bodies(node.op, lambda body: self._body(node, body)).apply(*operands))
        if node not in self.placed:
            is_dynamic = is_layer(node) and self.parts.owners[node] in self.settings.per_token
            return [self._per_token(node, *operands)] if is_dynamic else None
        if isinstance(node.op, Recurrence):
            results = self._loop(node, node.op, operands)
        elif is_embedding(node):
            results = [self._embedding(node, operands[1])]
        elif is_layer(node):
            results = [self.layer(node, operands, self._result_type(node))]
        else:
            results = [self._cheap(node, operands)]
        for old, new in zip(node.outputs, results, strict=True):
            new.name = new.name or old.name
        return [dequantize(x) if x.qtype else x for x in results]

    def _body(self, node: Node, body: Graph) -> Graph:
        """A branch or a loop's step, between floats. One that was never seen stays as it is."""
        profile, settings, keys = self.parts.profile, self.settings, tensor_keys(body)
        seen = [profile.tensors.get(key) for key in keys.values()]
        if not all(seen) or not any(each and each.total for each in seen):
            return body
        if isinstance(node.op, prim.Scan):
            # Errors in what a loop carries would add up over the steps.
            cheap = [each for each in body.nodes if settings.role(each.op) != "costly"]
            floats = {keys[x] for each in cheap for x in each.outputs if x in keys}
            floats -= {keys[each.outputs[0]] for each in body.nodes if is_layer(each)}
            settings = attrs.evolve(settings, in_float=settings.in_float | floats)
        inner = Converter(body, profile, settings)
        return rewrite(inner.parts.graph, inner.rule)

    def integers(self, x: Value, qtype: QType) -> Value:
        """The float `x` in the type `qtype`, converted at most once."""
        if x.data is not None:
            return const(nearest(x.data, qtype), qtype, name=x.name)
        source = stored(x)
        if source is not None and source.qtype == qtype:
            return source
        if (x, qtype) not in self._converted:
            if source is not None and source.dtype in NARROW and not qtype_of(source).channels:
                self._converted[x, qtype] = Requantize(qtype, self.rounding)(source)
            else:
                self._converted[x, qtype] = Quantize(qtype, self.rounding)(x).named(x.name)
        return self._converted[x, qtype]

    def _schema(self, node: Node) -> Schema:
        return attrs.evolve(self.settings.schema, dtype=self.placed[node])

    def _operand(self, node: Node, at: int, new: Value, dtype: DType | None = None) -> Value:
        """The integers of an operand. A constant gets a range of its own."""
        if self.settings.integers_only:
            # Its maker may have had no choice of type.
            dtype, source = self.placed[node], stored(new)
            if source and are_activations(source) and source.dtype == dtype:
                return source
        if new.data is None:
            return self.integers(new, self.types.of(node.inputs[at], dtype))
        qtype = self._schema(node).activation(new.data.min(initial=0), new.data.max(initial=0))
        return self.integers(new, qtype).named(new.name or self._name(node, "constant"))

    def _name(self, node: Node, role: str) -> str:
        return f"{self.parts.keys[node.outputs[0]]}/{role}"

    def _result_type(self, node: Node) -> QType | None:
        """None where only float ops read the result: they get the accumulator, unrounded."""
        result = node.outputs[0]
        if self.settings.integers_only:
            return self.types.of(result, self.placed[node])
        read = result in self._results or any(x in self.placed for x in self.parts.users[result])
        read &= result not in self._final
        wide = self.placed[node].itemsize > 1
        return self.types.of(result) if read or wide or self.parts.is_component(node) else None

    def _apply(self, node: Node, operands: Sequence[Value], out: QType | None) -> Value:
        """The op's integer form. One that has none runs in float, between its integers."""
        views = [dequantize(x) if x.qtype else x for x in operands]
        result = apply_form(
            FormBuilder(arithmetic=self.settings.arithmetic, goal=out), node.op, views
        )
        if isinstance(result, Declined):
            result = node.op(*views)
        return Quantize(out, self.rounding)(result) if out and not result.qtype else result

    def _cheap(self, node: Node, operands: Sequence[Value]) -> Value:
        dtype = self.placed[node] if self.settings.integers_only else None
        op, out = node.op, self.types.of(node.outputs[0], dtype)
        if self.settings.role(op) == "shared" and sum(x.dtype == FLOAT32 for x in operands) > 1:
            joined = [self.integers(x, out) if x.dtype == FLOAT32 else x for x in operands]
            return self._apply(node, joined, out)
        strict = any(not form.any_operands for form in forms_of(op, self.settings.arithmetic))
        given = [
            self._operand(node, at, x) if is_activation(x) or (strict and x.dtype == FLOAT32) else x
            for at, x in enumerate(operands)
        ]
        if isinstance(op, nn.Add) and qtype_of(given[0]).channels:
            return arithmetic.Add(out, self.rounding)(*given)
        return self._apply(node, given, out)

    def _by_channel(self, node: Node) -> bool:
        stacked = isinstance(node.op, nn.MatMul) and (
            node.inputs[1].rank > 2 or node.inputs[1].data is None
        )
        lacks_kernel = self.settings.integers_only and (stacked or is_embedding(node))
        return self.settings.per_channel and not lacks_kernel

    def _embedding(self, node: Node, indices: Value) -> Value:
        table, axis = node.inputs[0], 1 if self._by_channel(node) else None
        assert table.data is not None
        name = table.name or self._name(node, "table")
        return node.op(
            weights.quantized_weights(table.data, name, self._schema(node), axis), indices
        )

    def layer(self, node: Node, operands: Sequence[Value], out: QType | None) -> Value:
        dtype, (x, w, *bias) = self.placed[node], operands
        if isinstance(node.op, nn.MatMul) and x.data is not None and w.data is None:
            # Only the right of a product takes a scale for each channel, so it is transposed.
            data, left = _swapped(self._operand(node, 1, w, dtype)), const(x.data.mT, name=x.name)
            return _swapped(self._with_weights(node, data, left, [], out))
        x = self._operand(node, 0, x, dtype)
        if w.data is None:
            return self._apply(node, [x, self._operand(node, 1, w, dtype), *bias], out)
        return self._with_weights(node, x, w, bias, out)

    def _with_weights(
        self, node: Node, x: Value, w: Value, bias: list[Value], out: QType | None
    ) -> Value:
        exact = bias[0].data if bias else None
        least = 0.0 if exact is None else weights.least_scales(exact, qtype_of(x))
        w, bias = self._constants(node, w, bias, self._schema(node), least)
        if bias and bias[0].data is not None:
            bias = [weights.quantized_bias(bias[0].data, bias[0].name, qtype_of(x), qtype_of(w))]
        return self._apply(node, [x, w, *bias], out)

    def _per_token(self, node: Node, x: Value, w: Value, *floats: Value) -> Value:
        w, bias = self._constants(node, w, list(floats), self.settings.schema)
        return HybridDense(asymmetric=True)(x, w, *bias).named(node.name)

    def _constants(
        self, node: Node, w: Value, bias: list[Value], schema: Schema, least: Array | float = 0.0
    ) -> tuple[Value, list[Value]]:
        """A layer's rounded weights, with no scale under `least`, and its corrected float bias."""
        floats = w.data
        assert floats is not None
        axis = w.rank - 1 if isinstance(node.op, nn.MatMul) else 0
        name = w.name or self._name(node, "weight")
        w = weights.quantized_weights(
            floats, name, schema, axis if self._by_channel(node) else None, least
        )
        w = self._rounder.improved(self.parts.keys[node.outputs[0]], floats, w)
        exact = bias[0].data if bias else None
        if (exact is not None or not bias) and (error := self._mean_error(node, w)) is not None:
            exact = -error if exact is None else exact - error
        if exact is None:
            return w, bias
        name = (bias[0].name if bias else "") or self._name(node, "bias")
        return w, [const(exact, FLOAT32, name=name)]

    def _mean_error(self, node: Node, w: Value) -> np.ndarray | None:
        """The part of the weights' rounding error that the bias can take back."""
        x, profile = node.inputs[0], self.parts.profile
        correctable = isinstance(node.op, nn.Conv2d | nn.Dense) and self.settings.bias_correction
        if not correctable or self.parts.is_component(node) or x.data is not None or 0 in w.shape:
            return None
        key = input_key(self.parts.keys[node.outputs[0]], profile.checksums)
        if key is None or key not in profile.channels or not dims.is_static(x.shape[-1:]):
            return None
        means = profile.by_channel(key, *dims.static(x.shape[-1:])).mean
        return weights.mean_error(node, w, means)

    def _loop(self, node: Node, op: Recurrence, operands: Sequence[Value]) -> list[Value]:
        """The same loop, over integer states and sequences."""
        body = op.body
        outer, inner, memo = [], [], {}
        for at, (old, new) in enumerate(zip(body.inputs, operands, strict=True)):
            if at >= op.carries + op.sequences and not self.parts.users[old]:
                continue  # the body has its own copy of a constant
            qtype = self.types.of(old) if old.dtype == FLOAT32 else None
            outer.append(self.integers(new, qtype) if qtype else new)
            inner.append(Value(Tensor(old.shape, qtype or old.dtype)))
            memo[old] = dequantize(inner[-1]) if qtype else inner[-1]
        replay(body.nodes, memo, self.rule)
        outputs = [self.integers(memo[old], self.types.of(old)) for old in body.outputs]
        return list(op.over(Graph(inner, outputs)).apply(*outer))


def _swapped(x: Value) -> Value:
    return prim.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))(x)
