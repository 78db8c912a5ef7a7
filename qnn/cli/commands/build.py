"""Compile a model ahead of time, to an object file, a C header and an example main.c.

The code needs no Python, malloc or libm. The C function takes each open size that has a --bound.
An open first dimension without one is built as 1.
"""

import argparse
from pathlib import Path

import attrs

import qnn
from qnn.api.building import Build
from qnn.cli import arguments, output


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="where the files go")
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="the CPU family (default: native, or the baseline of another architecture)",
    )
    parser.add_argument(
        "--triple", help="another platform, such as aarch64-linux-gnu or thumbv7em-none-eabi"
    )
    parser.add_argument(
        "--name", default="model", help="what files and symbols start with (default: model)"
    )
    parser.add_argument(
        "--softfp", action="store_true", help="use the floating-point unit under an eabi triple"
    )
    parser.add_argument(
        "--bound",
        action="append",
        default=[],
        type=_bound,
        metavar="NAME=MOST",
        help="the most that an open size may be, such as sequence=128; repeat it for each",
    )
    parser.add_argument(
        "--ram",
        type=_bytes,
        metavar="BYTES",
        help="the most RAM for the arena, state, inputs, outputs and stack together",
    )
    parser.add_argument("--layers", action="store_true", help="list each layer's flash and RAM")


def _bytes(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, like 65536")
    return int(text)


def _bound(text: str) -> tuple[str, int]:
    name, _, most = text.rpartition("=")
    if not (name and most.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like sequence=128")
    return name, int(most)


def run(args: argparse.Namespace) -> None:
    graph = arguments.load_model(args)
    built = qnn.build(
        graph,
        args.output,
        target=args.target,
        triple=args.triple,
        name=args.name,
        softfp=args.softfp,
        bounds=dict(args.bound),
        ram=args.ram,
    )
    if args.json:
        fields = attrs.asdict(built, filter=lambda field, _: args.layers or field.name != "layers")
        paths = {key: str(value) for key, value in fields.items() if isinstance(value, Path)}
        output.show_json(fields | paths | {"ram_bytes": built.ram_bytes})
        return
    code_bytes = built.flash_bytes - built.constant_bytes - built.routine_bytes
    flash = _breakdown(
        code=code_bytes, constants=built.constant_bytes, routines=built.routine_bytes
    )
    ram = _breakdown(
        arena=built.arena_bytes,
        state=built.state_bytes,
        tensors=built.io_bytes,
        stack=built.stack_bytes,
    )
    rows = [
        ("Wrote", f"{built.object_file}, {built.header}, {built.example}"),
        ("Target", f"{built.target} on {built.triple}"),
        ("CPU features", ", ".join(built.cpu_features) or "the baseline"),
        ("Flash", flash),
        ("RAM", ram),
    ]
    if args.layers:
        output.show(_by_layer(built) + "\n")
    output.show(output.table(None, rows))


def _by_layer(built: Build) -> str:
    rows = []
    for layer in built.layers:
        sizes = (layer.operations, layer.code_bytes, layer.constant_bytes, layer.arena_bytes)
        cells = ("-" if size is None else f"{size:,}" for size in sizes)
        rows.append([output.shortened(layer.name), layer.algorithm, *cells])
    return output.table(["layer", "kernel", "operations", "code", "constants", "arena"], rows)


def _breakdown(**parts: int | None) -> str:
    sizes = {name: size for name, size in parts.items() if size}
    listed = ", ".join(f"{name} {output.size_text(size)}" for name, size in sizes.items())
    return f"{sum(sizes.values()):,} bytes ({listed})"
