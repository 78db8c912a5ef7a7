"""The graph's inputs: as the file declares them, and as the caller pins them."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from qnn.errors import GraphError, InputError, ModelError, UnsupportedError
from qnn.frontend.onnx.file.constants import carrier
from qnn.frontend.onnx.file.protos import GraphProto, ValueInfoProto
from qnn.frontend.onnx.file.repeated_dims import Repeats
from qnn.frontend.onnx.file.structure import checked_name
from qnn.ir import Dim, Shape, Size, Value, dims, input
from qnn.resources import limits

Shapes: TypeAlias = Mapping[str, Sequence[int]]

#: Stands for a batch that the file fixes at 1 and the caller changes.
BATCH = Dim.named("the new batch")
#: What exporters write for a size that has no name.
_ANONYMOUS = ("", "?", "None", "-1")


def declare_inputs(
    graph: GraphProto, shapes: Shapes | None, repeats: Repeats
) -> tuple[list[Value], int | None]:
    """Return the inputs, and the size that `BATCH` has in them if the batch is changed."""
    stored = {tensor.name for tensor in graph.initializer}
    entries = [entry for entry in graph.input if entry.name not in stored]
    declared = {checked_name(entry.name): _declared_shape(entry) for entry in entries}
    if len(declared) < len(entries) or "" in declared:
        raise ModelError("the graph's inputs do not have distinct names")
    pinned = _checked_pins(shapes, declared)
    given: dict[str, set[int]] = {}
    for name, shape in pinned.items():
        declared[name] = _pin(name, declared[name], shape, given)
    batch = given.pop(str(BATCH), set())
    if len(batch) > 1:
        raise InputError(f"shapes gives {BATCH} two sizes, {min(batch)} and {max(batch)}")
    # An input that is not pinned follows those that are, where they agree.
    sizes = {name: min(found) for name, found in given.items() if len(found) == 1}
    known = {}
    for name, own in declared.items():
        if own is None:
            raise UnsupportedError(
                f"the input {name!r} has no declared rank; give it in load(..., shapes=...)"
            )
        known[name] = tuple(dims.substitute(size, sizes) for size in own)
    if batch:
        repeats.tie_all()
    known, inputs = repeats.separated(known), []
    for entry in entries:
        try:
            dtype, _ = carrier(entry.type.tensor_type.elem_type)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"the input {entry.name!r}: {error}") from None
        inputs.append(input(entry.name, known[entry.name], dtype))
    return inputs, min(batch, default=None)


def _declared_shape(entry: ValueInfoProto) -> Shape | None:
    if not entry.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {entry.name!r} is not a tensor")
    if not entry.type.tensor_type.HasField("shape"):
        return None
    shape: list[Size] = []
    for axis, size in enumerate(entry.type.tensor_type.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        elif checked_name(size.dim_param) in _ANONYMOUS:
            shape.append(Dim.named(f"{entry.name}[{axis}]"))
        else:
            shape.append(Dim.named(size.dim_param))
    limits.check("rank", len(shape), f"the input {entry.name!r}")
    return tuple(shape)


def _checked_pins(
    shapes: Shapes | None, declared: Mapping[str, object]
) -> dict[str, tuple[int, ...]]:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes is {shapes!r}; expected a dict from input names to shapes")
    pinned = {}
    for name, shape in (shapes or {}).items():
        if name not in declared:
            raise InputError(f"shapes names {name!r}, but the inputs are {list(declared)}")
        try:
            pinned[name] = dims.as_ints(shape)
        except GraphError as error:
            raise InputError(f"shapes[{name!r}]: {error}") from None
        if any(size < 0 for size in pinned[name]):
            raise InputError(f"shapes[{name!r}] is {pinned[name]}, which has a negative size")
    return pinned


def _pin(
    name: str, declared: Shape | None, given: tuple[int, ...], sizes: dict[str, set[int]]
) -> Shape:
    """Record in `sizes` what the given shape says about open dimensions."""
    if declared is None:
        return given
    shape = declared
    if declared[:1] == (1,) and given and given[0] > 1:
        shape = (BATCH, *declared[1:])
    fixed = [(old, new) for old, new in zip(shape, given, strict=False) if isinstance(old, int)]
    if len(given) != len(shape) or any(old != new for old, new in fixed):
        raise InputError(
            f"shapes[{name!r}] is {given}, but the file fixes the shape at {declared}; "
            "only open dimensions and a leading batch of 1 can change"
        )
    for old, new in zip(shape, given, strict=True):
        if isinstance(old, Dim):
            sizes.setdefault(str(old), set()).add(new)
    return tuple(old if old == BATCH else new for old, new in zip(shape, given, strict=True))
