"""Fills in the templates of the header and the example.

Text from a model reaches them only inside string literals, never in a comment or an identifier.
"""

import string
from collections.abc import Iterable, Sequence
from importlib import resources

import numpy as np

from qnn.codegen.aot.bundle import Bundle
from qnn.codegen.program import ALIGNMENT, Import
from qnn.dtypes import DType
from qnn.ir import Value, dims

#: Not `?`, which starts a trigraph, nor `*`, for the sake of tools that look for comments.
_PLAIN = frozenset((string.ascii_letters + string.digits + " _-+.,:;/()[]<>='").encode())
#: C99 promises string literals of 4,095 characters.
_LONGEST_STRING = 4000
_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}


def header(bundle: Bundle) -> str:
    program, prefix = bundle.program, bundle.name.upper()
    ports = bundle.ports.items()
    return _fill(
        "model.h",
        bundle,
        triple=_string(bundle.machine.triple),
        target=_string(bundle.target.name),
        features=_string(",".join(bundle.machine.requires)),
        uses_amx=int("amx-tile" in bundle.machine.requires),
        alignment=ALIGNMENT,
        arena_bytes=bundle.arena_bytes,
        tensor_bytes=bundle.front_bytes + bundle.memory.tensor_bytes,
        scratch_bytes=bundle.memory.scratch_bytes,
        state_bytes=program.initial_state.size,
        input_count=len(bundle.inputs),
        output_count=len(bundle.outputs),
        tensors="\n\n".join(
            _macros(bundle, f"{prefix}_{port.upper()}", value) for port, value in ports
        )
        + _offsets(bundle),
        parameters="\n".join(
            f"    {'const ' if port.startswith('input') else ''}{_c_type(value.dtype)} *{port},"
            for port, value in ports
        ),
        sizes="\n    int32_t *sizes," * bool(bundle.bounds),
        imports=_prototypes(program.imports) + _sizes(bundle),
        errors="\n".join(
            f"    case {status}: return {_string(message)};"
            for status, message in enumerate(("success", *bundle.errors))
        ),
    )


def example(bundle: Bundle) -> str:
    macros = {port: f"{bundle.name}_{port}".upper() for port in bundle.ports}
    given = len(bundle.bounds.sizes.given) if bundle.bounds else 0
    # Where each tensor lies: in an array of its own, or at an offset in the arena.
    places = {
        port: f"NULL, {macro}_OFFSET" if bundle.inside else f"{port}, 0"
        for port, macro in macros.items()
    }
    buffers = [f"static {macro}_TYPE {port}[{macro}_SIZE + 1];" for port, macro in macros.items()]
    own = ["/* One spare element each, since C has no empty arrays. */", *buffers, "", ""]
    addresses = (f"({x}_TYPE *)data_of({at})" for at, x in enumerate(macros.values()))
    return _fill(
        "main.c",
        bundle,
        buffers="" if bundle.inside else "\n".join(own),
        tensors="\n".join(
            f"    {{{places[port]}, {macro}_BYTES, sizeof({macro}_TYPE)}},"
            for port, macro in macros.items()
        ),
        usage=" ".join([*macros, *(f"size_{at}" for at in range(given))]).upper(),
        rank=max(value.rank for value in bundle.ports.values()) + 1,
        arguments=", ".join([*addresses, *["sizes"] * bool(bundle.bounds)]),
    )


def _offsets(bundle: Bundle) -> str:
    macros = [
        f"#define {bundle.name.upper()}_{port.upper()}_OFFSET {offset}"
        for port, offset in zip(bundle.ports, bundle.offsets, strict=False)
    ]
    return _fill("offsets.h", bundle, macros="\n".join(macros)) if macros else ""


def _sizes(bundle: Bundle) -> str:
    if (bounds := bundle.bounds) is None:
        return ""
    macros = [
        f"#define {bundle.name.upper()}_SIZE_{at}_{suffix} {text}"
        for at, name in enumerate(bounds.names)
        for suffix, text in (("NAME", _string(name)), ("MAX", bounds.ranges[name][1]))
    ]
    counts = {"count": len(bounds.names), "given": len(bounds.sizes.given)}
    return _fill("sizes.h", bundle, macros="\n".join(macros), **counts)


def _fill(template: str, bundle: Bundle, **fields: object) -> str:
    text = resources.files(__package__).joinpath(template).read_text()
    return string.Template(text).substitute(fields, name=bundle.name, NAME=bundle.name.upper())


def _macros(bundle: Bundle, prefix: str, value: Value) -> str:
    shape = tuple(map(bundle.most, value.shape))
    macros: dict[str, object] = {
        "NAME": _string(value.name),
        "TYPE": _c_type(value.dtype),
        "DTYPE": _string(value.dtype.name),
        "RANK": len(shape),
        "SHAPE": _initializer(shape or (1,)),
        "SIZE": bundle.most(dims.product(value.shape)),
        "BYTES": bundle.size_in_bytes(value),
    }
    if (qtype := value.qtype) and qtype.channels is None:
        macros |= {"SCALE": qtype.scale, "ZERO_POINT": f"({qtype.zero_point})"}
    elif qtype:
        scales, zero_points = np.broadcast_arrays(qtype.scale, qtype.zero_point)
        macros |= {
            "AXIS": value.type.channel_axis,
            "SCALES": _initializer(scales.ravel().tolist()),
            "ZERO_POINTS": _initializer(zero_points.ravel().tolist()),
        }
        macros |= {"BLOCK": qtype.block} if qtype.block else {}
    return "\n".join(f"#define {prefix}_{suffix} {text}" for suffix, text in macros.items())


def _prototypes(imports: Sequence[Import]) -> str:
    lines = [
        "",
        "/* The model calls these, so link it with them. Each returns 0 unless it failed. */",
    ]
    for each in imports:
        parameters = [
            _c_type(dtype) if by_value else f"const {_c_type(dtype)} *"
            for dtype, by_value in each.operands
        ]
        parameters += [f"{_c_type(dtype)} *" for dtype in each.results]
        lines.append(f"int32_t {each.function.name}({', '.join(parameters)});")
    return "\n".join([*lines, ""]) if imports else ""


def _c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype.name, f"{dtype.name}_t")


def _initializer(numbers: Iterable[float]) -> str:
    return "{" + ", ".join(map(repr, numbers)) + "}"


def _string(text: str) -> str:
    encoded = text.encode(errors="replace")[:_LONGEST_STRING]
    return '"' + "".join(chr(c) if c in _PLAIN else f"\\{c:03o}" for c in encoded) + '"'
