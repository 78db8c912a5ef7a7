"""Converts the nodes of a graph, a branch or a function, and keeps its tensors by name."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from qnn.dtypes import FLOAT32
from qnn.errors import GraphError, InputError, ModelError, QnnError, UnsupportedError
from qnn.frontend.answers import first_answer
from qnn.frontend.common.data_sizes import DataSizes
from qnn.frontend.common.folding import Folder
from qnn.frontend.common.generator import Generator
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file import float16, structure
from qnn.frontend.onnx.file.constants import NARROW, read_tensor
from qnn.frontend.onnx.file.defaults import is_default
from qnn.frontend.onnx.file.external_data import DataFiles
from qnn.frontend.onnx.file.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
)
from qnn.frontend.onnx.file.repeated_dims import Repeats
from qnn.frontend.onnx.layout import Bound, Permuted, Stack
from qnn.frontend.onnx.qdq_marks import marked
from qnn.frontend.onnx.registry import CONVERTERS, Converter
from qnn.ir import Dim, Value, const
from qnn.ir.graph import nodes_behind
from qnn.ir.node import next_serial
from qnn.resources import limits

Continuation = Callable[[Sequence[Bound]], list[Bound]]


@attrs.define
class Fork(Exception):
    """A node's results have ranks that depend on a condition, so no one tensor can stand for them.

    `join` is handed a function that converts the rest of the graph for some results of the node.
    It calls that in each branch, and returns the graph's outputs.
    """

    join: Callable[[Continuation], list[Bound]]


@attrs.define
class Source:
    """What all scopes of one import share."""

    files: DataFiles
    functions: Mapping[tuple[str, str], FunctionProto]
    outputs: frozenset[str]
    #: The size that stands in for a batch that the file fixes at 1, if it is being changed.
    batch: Dim | None = None
    repeats: Repeats = attrs.Factory(Repeats)
    folder: Folder = attrs.Factory(Folder)
    sizes: DataSizes = attrs.Factory(DataSizes)
    generator: Generator = attrs.Factory(Generator)
    converted: int = 0
    forks: int = 0
    #: A DequantizeLinear has been met, so it matters which operators move floats.
    dequantizes: bool = False


@attrs.define
class Scope:
    source: Source
    opsets: Mapping[str, int]
    #: The scope whose tensors a branch sees too.
    parent: Scope | None = None
    #: The attributes that a function was called with.
    arguments: Mapping[str, AttributeProto] = attrs.Factory(dict)
    #: What goes before the names of this scope's tensors.
    prefix: str = ""
    depth: int = 0
    #: The number of the step in each loop around this scope. A Scan has none.
    iterations: tuple[Value | None, ...] = attrs.field(default=(), init=False)
    _operator: str = attrs.field(default="", init=False)
    _tensors: dict[str, Bound | QnnError] = attrs.field(factory=dict, init=False)
    _stored: dict[str, TensorProto] = attrs.field(factory=dict, init=False)
    _float_types: dict[str, int] = attrs.field(factory=dict, init=False)

    @property
    def folder(self) -> Folder:
        return self.source.folder

    @property
    def sizes(self) -> DataSizes:
        return self.source.sizes

    def lookup(self, name: str) -> Bound:
        if name not in self._tensors and name in self._stored:
            data = read_tensor(self._stored[name], self.source.files)
            self._tensors[name] = Permuted.of(const(data, name=structure.checked_name(name)))
        found = self._tensors.get(name)
        if isinstance(found, QnnError):
            raise found
        if found is not None:
            return found
        if self.parent is None:
            raise ModelError(f"nothing produces the tensor {name!r}")
        return self.parent.lookup(name)

    def count_node(self) -> None:
        self.source.converted += 1
        limits.check("nodes", self.source.converted, "the model")

    def stored_type(self, name: str) -> int:
        if name in self._stored:
            return self._stored[name].data_type
        if (declared := self._float_types.get(name, 0)) in NARROW:
            return declared
        return self.parent.stored_type(name) if self.parent and name not in self._tensors else 0

    def float_type(self, name: str) -> int:
        """The ONNX element type of a tensor, as far as that tells 16-bit floats from others."""
        if name in self._float_types or name in self._stored:
            return self._float_types.get(name) or self.stored_type(name)
        return self.parent.float_type(name) if self.parent and name not in self._tensors else 0

    def run_graph(self, graph: GraphProto, inputs: Mapping[str, Bound]) -> list[Bound]:
        """Convert a graph in this scope, and return its outputs."""
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._float_types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
        return self._run(graph.node, inputs, [entry.name for entry in graph.output])

    def run_branch(
        self, graph: GraphProto, inputs: Sequence[Bound] = (), prefix: str = ""
    ) -> list[Bound]:
        """Convert a subgraph, which sees the tensors of this scope."""
        if len(inputs) != len(graph.input):
            raise ModelError(f"its subgraph has {len(graph.input)} inputs; expected {len(inputs)}")
        prefix = self.prefix + prefix
        inner = Scope(self.source, self.opsets, self, self.arguments, prefix, self.depth + 1)
        inner.iterations = self.iterations
        if inputs and isinstance(first := inputs[0], Permuted):
            inner.iterations += (first.stored if self._operator == "Loop" else None,)
        return inner.run_graph(graph, {e.name: x for e, x in zip(graph.input, inputs, strict=True)})

    def run_function(self, function: FunctionProto, call: OnnxNode) -> list[Bound | None]:
        """Convert a function's body in place of a node."""
        call.unread_attributes.clear()
        arguments = {default.name: default for default in function.attribute_proto}
        opsets = {**self.opsets, **structure.opset_versions(function.opset_import)}
        prefix = f"{self.prefix}{next(filter(None, call.node.output))}/"
        inner = Scope(
            self.source, opsets, None, {**arguments, **call.attributes}, prefix, self.depth + 1
        )
        inner.iterations = self.iterations
        inputs = {name: call.bound(at) for at, name in enumerate(function.input) if call.has(at)}
        given = zip(function.input, call.node.input, strict=False)
        inner._float_types = {own: self.float_type(name) for own, name in given}
        absent = set(function.input) - set(inputs)
        wanted = [own for own, name in zip(function.output, call.node.output, strict=False) if name]
        nodes = [_without_inputs(node, absent) for node in function.node]
        results = dict(zip(wanted, inner._run(nodes, inputs, wanted), strict=True))
        for own, name in zip(function.output, call.node.output, strict=False):
            self._float_types[name] = inner.float_type(own)
        for result in results.values():
            if isinstance(result, Permuted) and result.stored.name.startswith(prefix):
                result.stored.name = ""
        return [results.get(name) for name in function.output]

    def _run(
        self, nodes: Sequence[NodeProto], inputs: Mapping[str, Bound], outputs: Sequence[str]
    ) -> list[Bound]:
        limits.check("nesting", self.depth, "the model")
        self._tensors.update(inputs)
        order = structure.execution_order(nodes, outputs)
        for at, node in enumerate(order):
            self.count_node()
            try:
                try:
                    self._convert(node)
                except Fork as fork:
                    self.source.forks += 1
                    return fork.join(functools.partial(self._continue, order[at:], outputs))
            except UnsupportedError as error:
                raise UnsupportedError(f"{structure.label(node)}: {error}") from None
            except (GraphError, InputError, ModelError) as error:
                raise ModelError(f"{structure.label(node)}: {error}") from None
        return [self.lookup(name) for name in outputs]

    def _continue(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], results: Sequence[Bound]
    ) -> list[Bound]:
        """Convert the nodes after the first, given its results."""
        inner = Scope(self.source, self.opsets, self, self.arguments, self.prefix, self.depth + 1)
        inner.iterations = self.iterations
        return inner._run(nodes[1:], dict(zip(nodes[0].output, results, strict=True)), outputs)

    def _convert(self, node: NodeProto) -> None:
        domain, self._operator = structure.domain_of(node.domain), node.op_type
        if domain not in self.opsets:
            raise ModelError(f"the file imports no opset for the domain {domain or 'ai.onnx'!r}")
        attributes, opset = self._attributes(node.attribute), self.opsets[domain]
        # Each has a call of its own, since what one that declines has read is not heeded.
        calls = {OnnxNode(node, attributes, opset, self): each for each in self._converters(node)}
        mark = next_serial()
        attempts = ((each.function, call) for call, each in calls.items())
        call, results = first_answer(attempts, Value | Permuted | list | Stack | None)
        converter = calls[call]
        _check_all_was_read(call, converter)
        folds = converter.folds and self._has_known_inputs(call)
        for index, name in enumerate(node.output):
            result = results[index] if index < len(results) else None
            if name in self._tensors or name in self._stored:
                raise ModelError(f"the tensor {name!r} is written twice")
            if name and result is None:
                missing = f"output {index} of {structure.label(node)} is not supported"
                self._tensors[name] = UnsupportedError(missing)
            elif name and isinstance(result, list | Stack):
                self._tensors[name] = result
            elif name and isinstance(result, Value | Permuted):
                result = self._finish(name, Permuted.of(result), mark, folds)
                marks = self.source.dequantizes and not folds
                self._tensors[name] = marked(call, result, mark) if marks else result
            if isinstance(result, list | Stack) or (
                result and Permuted.of(result).stored.dtype == FLOAT32
            ):
                self._float_types.setdefault(name, float16.float_type(call, index))
        self.source.dequantizes |= node.op_type == "DequantizeLinear"
        if node.op_type == "Constant" and "value" in call.attributes:
            self._stored[node.output[0]] = call.attributes["value"].t

    def _has_known_inputs(self, call: OnnxNode) -> bool:
        inputs = (self.lookup(name) for name in call.node.input if name)
        known = (isinstance(x, Permuted) and self.folder.knows(x.stored) for x in inputs)
        return call.op_type in ("Shape", "Size") or all(known)

    def _finish(self, name: str, result: Permuted, mark: int, folds: bool) -> Permuted:
        """Check a node's result, fold it if possible, and name it."""
        count = math.prod(max(size, 1) for size in result.shape if isinstance(size, int))
        limits.check("rank", result.rank, f"the tensor {name!r}")
        limits.check("arena_bytes", count * result.stored.dtype.itemsize, f"the tensor {name!r}")
        if self.source.repeats.exist:
            self.source.repeats.watch(nodes_behind([result.stored], mark))
        if folds and (simpler := self.folder.fold(result.stored, mark)) is not result.stored:
            result = result.like(simpler)
        if result.stored.serial > mark and (folds or not result.stored.name):
            # An output keeps its name for the value that is in the file's order.
            moved = name in self.source.outputs and not result.is_plain
            result.stored.name = self.prefix + structure.checked_name(name) + "/stored" * moved
        _name_steps(result.stored, self.prefix + structure.checked_name(name), mark)
        return result

    def _converters(self, node: NodeProto) -> list[Converter]:
        """Those to try, in order. The file's own function of that name comes last."""
        name = structure.operator_name(node.domain, node.op_type)
        found = CONVERTERS.find(name)
        if (function := self.source.functions.get((name, node.overload))) is not None:
            inline = functools.partial(self.run_function, function)
            found.append(Converter(inline, (), False, False))
        if found and any(self.stored_type(each) in NARROW for each in node.input):
            found = [each for each in found if each.four_bit]
            if not found:
                raise UnsupportedError("4-bit and 2-bit inputs are not supported")
        return found

    def _attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, AttributeProto]:
        found = {
            each.name: self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in attributes
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}


def _name_steps(result: Value, name: str, mark: int) -> None:
    """Name the layers and gathers within a node after its result, for profiles and errors."""
    counts: Counter[str] = Counter()
    for node in nodes_behind([result], mark):
        dialect, _, kind = node.op.name.partition(".")
        if not node.name and (dialect == "nn" or kind == "gather"):
            node.outputs[0].name = f"{name}/{kind}{counts[kind] or ''}"
            counts[kind] += 1


def _without_inputs(node: NodeProto, absent: set[str]) -> NodeProto:
    """A function's node, less the optional inputs that the function was not given."""
    if absent.isdisjoint(node.input):
        return node
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _check_all_was_read(call: OnnxNode, converter: Converter) -> None:
    """Refuse a node that says something that its converter has not heeded."""
    if call.unread_inputs:
        raise UnsupportedError(f"input {min(call.unread_inputs)} is not supported")
    for name in sorted(call.unread_attributes.difference(converter.ignores), key=str):
        if not is_default(call, name):
            raise UnsupportedError(f"the attribute {name!r} is not supported")
