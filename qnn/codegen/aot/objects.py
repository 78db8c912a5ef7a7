"""The object file: the program's code and constants, behind the functions of the header."""

import re

from qnn.codegen import llvm
from qnn.codegen.aot import square_root
from qnn.codegen.aot.bundle import MISPLACED, Bundle
from qnn.codegen.llvm.text import Function, Pointer
from qnn.codegen.program import ALIGNMENT, ENTRY
from qnn.dtypes import Array

# The volatile store keeps LLVM from calling memcpy.
_RESET = """
define void @{name}_reset(ptr %state) nounwind {{
entry:
  br label %next
next:
  %index = phi i32 [ 0, %entry ], [ %index.next, %copy ]
  %more = icmp ult i32 %index, {size}
  br i1 %more, label %copy, label %done
copy:
  %from = getelementptr i8, ptr @qnn.initial_state, i32 %index
  %to = getelementptr i8, ptr %state, i32 %index
  %byte = {byte}
  store volatile i8 %byte, ptr %to
  %index.next = add i32 %index, 1
  br label %next
done:
  ret void
}}
"""


def object_file(bundle: Bundle) -> bytes:
    """Compile the bundle. Its data goes in afterwards, since LLVM is slow to parse megabytes."""
    code = bytearray(llvm.object_code(module(bundle), bundle.machine))
    blocks = {name: data for name, data in _blocks(bundle).items() if data.size}
    starts = [code.index(_marker(name)) for name in blocks]
    for start, (name, data) in zip(starts, blocks.items(), strict=True):
        filled = data.tobytes().ljust(len(_marker(name)), b"\0")
        code[start : start + len(filled)] = filled
    return bytes(code)


def module(bundle: Bundle) -> str:
    """The bundle's LLVM IR, with placeholders for its data."""
    program = bundle.program
    private, count = re.subn(
        rf"^define i32 @{ENTRY}\(", "define internal i32 @qnn.run(", program.llvm_ir, flags=re.M
    )
    assert count == 1
    byte = "load i8, ptr %from" if program.initial_state.any() else "add i8 0, 0"
    reset = _RESET.format(name=bundle.name, size=program.initial_state.size, byte=byte)
    placeholders = (_placeholder(name, data.size) for name, data in _blocks(bundle).items())
    private += _shape(bundle, private)
    roots = square_root.definitions_for(private) if bundle.target.small else []
    return "\n".join([private, *placeholders, _run(bundle), reset, *roots])


def _blocks(bundle: Bundle) -> dict[str, Array]:
    initial = bundle.program.initial_state
    return {
        "constants": bundle.program.constants,
        "initial_state": initial if initial.any() else initial[:0],
    }


def _marker(name: str) -> bytes:
    return f"<the place of {name}>".encode()


def _placeholder(name: str, size: int) -> str:
    marker = _marker(name).decode() if size else ""
    head, rest = f"[{len(marker)} x i8]", f"[{max(0, size - len(marker))} x i8]"
    return (
        f"@qnn.{name} = internal constant <{{ {head}, {rest} }}> "
        f'<{{ {head} c"{marker}", {rest} zeroinitializer }}>, align {ALIGNMENT}'
    )


def _run(bundle: Bundle) -> str:
    fn, bounds = Function(bundle.target.pointer_bytes), bundle.bounds
    addresses = [f"%{name}" for name in bundle.ports]
    parameters = [
        *addresses,
        *["%sizes"] * bool(bounds),
        "%arena",
        "%state",
        "%parallel_for",
        "%pool",
    ]
    for address, offset in zip(addresses, bundle.offsets, strict=False):
        with fn.when(fn.emit(f"icmp ne ptr {address}, {fn.address(Pointer('%arena', offset))}")):
            fn.return_now(f"i32 {bundle.errors.index(MISPLACED) + 1}")
    arena = fn.address(Pointer("%arena", bundle.front_bytes))
    if bounds:
        addresses.append(bounds.fill_table(fn, len(bundle.errors)).ref)
    io = fn.at_entry(f"alloca ptr, i32 {len(addresses)}")
    for index, address in enumerate(addresses):
        fn.do(f"store ptr {address}, ptr {fn.emit(f'getelementptr ptr, ptr {io}, i32 {index}')}")
    arguments = (
        f"ptr @qnn.constants, ptr {arena}, ptr %state, ptr {io}, ptr %parallel_for, ptr %pool"
    )
    status = fn.emit(f"call i32 @qnn.run({arguments})")
    if bounds:
        bounds.report(fn, Pointer(addresses[-1]))
    fn.do(f"ret i32 {status}")
    head = f"@{bundle.name}_run({', '.join(f'ptr {each}' for each in parameters)})"
    return f"define i32 {head} nounwind {{\n{fn.body()}\n}}"


def _shape(bundle: Bundle, declared: str) -> str:
    if bundle.bounds is None:
        return ""
    fn = Function(bundle.target.pointer_bytes)
    bundle.bounds.write_shapes(fn, bundle.shapes)
    head = f"@{bundle.name}_shape(ptr %sizes, i32 %tensor, ptr %shape)"
    new = sorted(each for each in fn.declarations if each not in declared)
    return "\n".join([*new, f"define i32 {head} nounwind {{", fn.body(), "}\n"])
