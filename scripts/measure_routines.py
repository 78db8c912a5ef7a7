"""Measure the flash that libgcc's arithmetic takes, for the figure that `qnn build` reports.

    python -m scripts.measure_routines

It needs arm-none-eabi-gcc and riscv64-unknown-elf-gcc, and writes qnn/codegen/aot/routines.json:
for each architecture, the size of each member of the library, and the routines that pull it in.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

TABLE = Path(__file__).parents[1] / "qnn/codegen/aot/routines.json"
COMPILERS = {
    "thumbv6m": "arm-none-eabi-gcc -mcpu=cortex-m0",
    "thumbv8m.base": "arm-none-eabi-gcc -mcpu=cortex-m23",
    # Every other Cortex-M has Thumb-2, and the same routines.
    "thumb": "arm-none-eabi-gcc -mcpu=cortex-m3",
    "riscv32": "riscv64-unknown-elf-gcc -march=rv32imac -mabi=ilp32",
}
#: The routines that LLVM calls, as Arm and as every other architecture name them.
ARM = r"__aeabi_([df](add|sub|mul|div|cmp..)|\w+2\w+|u?[il]div(mod)?|l(mul|asr|ls[lr]))|__clzsi2"
OTHERS = (
    r"__((add|sub|mul|div)[sd]f3|(eq|ne|lt|le|gt|ge|unord|extendsf|truncdf)[sd]f2"
    r"|(fix|fixuns|float|floatun)([sd][fi]){2}|(u?div|u?mod|ashl|ashr|lshr)di3|clz[sd]i2)"
)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def measure(compiler, pattern, program):
    library = run(*compiler, "-print-libgcc-file-name").strip()
    sizes = {row[5]: int(row[0]) for row in map(str.split, run("size", library).splitlines()[1:])}
    defined = re.findall(r" [TW] (\w+)$", run("nm", library), re.M)
    members = {}
    for routine in sorted({name for name in defined if re.fullmatch(pattern, name)}):
        trace = run(*compiler, "-nostdlib", f"-Wl,-e,{routine},-t,-t", "-lgcc", "-o", program)
        for member in re.findall(r"\)(\S+\.o)$", trace, re.M):
            members.setdefault(member, []).append(routine)
    return [f"{sizes[member]} {' '.join(routines)}" for member, routines in members.items()]


def main():
    with tempfile.TemporaryDirectory() as folder:
        table = {
            name: measure(command.split(), ARM if "arm" in command else OTHERS, f"{folder}/a.out")
            for name, command in COMPILERS.items()
        }
    TABLE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
