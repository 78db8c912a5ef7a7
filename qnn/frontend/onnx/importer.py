"""From the bytes of an ONNX file to a graph."""

from collections import Counter
from pathlib import Path

from qnn.errors import GraphError, InputError, ModelError, UnsupportedError
from qnn.files import Contents
from qnn.frontend.onnx.aliases import with_aliases
from qnn.frontend.onnx.batching import check_independent
from qnn.frontend.onnx.file import structure
from qnn.frontend.onnx.file.external_data import DataFiles
from qnn.frontend.onnx.file.inputs import BATCH, Shapes, declare_inputs
from qnn.frontend.onnx.file.protos import FunctionProto, GraphProto, ModelProto
from qnn.frontend.onnx.file.repeated_dims import Repeats, Tied
from qnn.frontend.onnx.layout import Permuted
from qnn.frontend.onnx.ports import half_ports, with_typed_inputs
from qnn.frontend.onnx.registry import CONVERTERS
from qnn.frontend.onnx.scope import Scope, Source
from qnn.ir import Graph, Value
from qnn.resources import limits
from qnn.rewrite.pipeline import run
from qnn.transform.composites import OPEN_COMPOSITES
from qnn.transform.pipelines import AFTER_ONNX
from qnn.transform.specialization import specialize

_MAX_ATTEMPTS = 3


def import_onnx(data: Contents, *, path: Path | None = None, shapes: Shapes | None = None) -> Graph:
    """Import a model. Its external data lies beside its `path`, and `shapes` pins its inputs."""
    model = structure.parse_model(data)
    files = DataFiles(path, data)
    limits.check("nodes", len(model.graph.node), "the model")
    missing = [f"{name} (x{count})" for name, count, known in _support(model) if not known]
    if missing:
        raise UnsupportedError(f"the model uses unsupported ONNX operators: {', '.join(missing)}")
    repeats = Repeats()
    for _ in range(_MAX_ATTEMPTS):
        try:
            return _import(model, files, shapes, repeats)
        except Tied:
            continue
        except (GraphError, ModelError, UnsupportedError):
            # The file may rely on its names, as when two branches must give the same shape.
            if not repeats.exist:
                raise
            break
    repeats.tie_all()
    return _import(model, files, shapes, repeats)


def _import(model: ModelProto, files: DataFiles, shapes: Shapes | None, repeats: Repeats) -> Graph:
    inputs, batch = declare_inputs(model.graph, shapes, repeats)
    if batch is None:
        return _described(_convert(model, inputs, files, repeats, rebatched=False), model.graph)
    try:
        graph = _convert(model, inputs, files, repeats, rebatched=True)
        check_independent(graph)
        return _described(specialize(graph, {str(BATCH): batch}), model.graph)
    except (GraphError, InputError, ModelError, UnsupportedError) as error:
        raise UnsupportedError(
            f"the file fixes its batch at 1, and cannot take {batch}: {error}. "
            "Run it on one entry at a time, or export it with an open batch dimension"
        ) from None


def _described(graph: Graph, source: GraphProto) -> Graph:
    return with_aliases(with_typed_inputs(graph), source).noting(half_ports=half_ports(source))


def operator_support(data: bytes) -> list[tuple[str, int, bool]]:
    """Each operator that a model uses, how often, and whether it has a converter."""
    return _support(structure.parse_model(data))


def _functions(model: ModelProto) -> dict[tuple[str, str], FunctionProto]:
    return {(structure.operator_name(f.domain, f.name), f.overload): f for f in model.functions}


def _support(model: ModelProto) -> list[tuple[str, int, bool]]:
    functions = _functions(model)
    counts: Counter[str] = Counter()
    bodies = [model.graph.node]
    local = {name for name, _ in functions}
    while bodies:
        for node in structure.all_nodes(bodies.pop()):
            name = structure.operator_name(node.domain, node.op_type)
            counts[name] += 1
            if not CONVERTERS.find(name) and (name, node.overload) in functions:
                bodies.append(functions.pop((name, node.overload)).node)
    known = local.union(filter(CONVERTERS.find, counts))
    return [(name, counts[name], name in known) for name in sorted(counts)]


def _convert(
    model: ModelProto, inputs: list[Value], files: DataFiles, repeats: Repeats, rebatched: bool
) -> Graph:
    names = [structure.checked_name(entry.name) for entry in model.graph.output]
    source = Source(
        files.count_afresh(),
        _functions(model),
        frozenset(names),
        BATCH if rebatched else None,
        repeats,
    )
    scope = Scope(source, structure.opset_versions(model.opset_import))
    results = scope.run_graph(model.graph, {value.name: Permuted.of(value) for value in inputs})
    outputs = {}
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, Permuted):
            raise UnsupportedError(f"the output {name!r} is not a tensor")
        outputs[name] = result.plain.named(name)
    listed = [outputs[name] for name in names]
    passes = (OPEN_COMPOSITES, *AFTER_ONNX) if source.dequantizes else AFTER_ONNX
    states, definitions = source.generator.states(), source.sizes.definitions
    return run(passes, Graph(inputs, listed, states, definitions=definitions))
