"""Links what `qnn.build` writes with a C compiler, and runs it, under qemu if need be."""

import platform
import shutil
import subprocess
from pathlib import Path

import attrs
import numpy as np

STRICT = ("-O1", "-Wall", "-Wextra", "-Werror")
EXAMPLES = Path(__file__).parents[2] / "examples/deploy"
_START = EXAMPLES / "cortex_m_start.c"
_M55F = ("-mcpu=cortex-m55", "-mfloat-abi=hard")


@attrs.frozen
class Platform:
    triple: str | None
    target: str | None
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()

    def missing(self):
        """Why programs for this platform cannot be run here, if they cannot."""
        for tool in (*self.compiler[:1], *self.emulator[:1]):
            if not shutil.which(tool):
                return f"{tool} is not installed"
        return None

    def link(self, built):
        program = built.example.with_name("program")
        sources = [built.example, built.object_file]
        run([*self.compiler, "-std=c99", "-pedantic", *STRICT, *sources, "-o", program])
        return program

    def command(self, program, arguments):
        if self.emulator[-1:] == ("-semihosting-config",):
            words = ",".join(f"arg={each}" for each in arguments)
            return [*self.emulator, words, "-kernel", program.name]
        if "-kernel" in self.emulator:
            return [*self.emulator, program.name, "-append", " ".join(arguments)]
        return [*self.emulator, program, *arguments]

    def outputs(self, program, inputs, like, sizes=()):
        """Run the example program, and return arrays of the dtypes and shapes of `like`."""
        names = [f"{index}.bin" for index in range(len(inputs) + len(like))]
        paths = [program.with_name(name) for name in names]
        for path, array in zip(paths, inputs, strict=False):
            path.write_bytes(array.tobytes())
        run(self.command(program, [*names, *map(str, sizes)]), cwd=program.parent)
        return [
            np.fromfile(path, array.dtype).reshape(array.shape)
            for path, array in zip(paths[len(inputs) :], like, strict=True)
        ]


class WebAssembly(Platform):
    def link(self, built):
        program = built.example.with_name("model.wasm")
        run([*self.compiler, built.object_file, "-o", program])
        return program


def run(command, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


def _aarch64(target, cpu):
    """On the oldest CPU with the target's features, where a newer instruction would trap."""
    compiler = "gcc" if platform.machine() == "aarch64" else "aarch64-linux-gnu-gcc"
    return Platform(
        "aarch64-linux-gnu", target, (compiler, "-static"), ("qemu-aarch64", "-cpu", cpu)
    )


def _cortex_m(triple, *flags, machine="mps2-an386", target=None):
    vectors = "0x10000000" if machine == "mps2-an521" else "0"
    link = ("--specs=rdimon.specs", f"-Wl,--section-start=.vectors={vectors}", str(_START))
    board = ("-machine", machine, "-nographic", "-semihosting", "-kernel")
    compiler = ("arm-none-eabi-gcc", *flags, *link)
    return Platform(triple, target, compiler, ("qemu-system-arm", *board))


def _cortex_m55(triple, target, *flags):
    """The program and its heap lie in the board's large memory."""
    place = ("-Wl,-Ttext-segment=0x60000000", Path(__file__).with_name("large_heap.c"))
    return _cortex_m(triple, *flags, *place, machine="mps3-an547", target=target)


def _armv7(target):
    """A Cortex-A8 has neither division nor fused multiply-adds."""
    compiler, emulator = ("arm-linux-gnueabihf-gcc", "-static"), ("qemu-arm", "-cpu", "cortex-a8")
    return Platform("armv7-linux-gnueabihf", target, compiler, emulator)


def _riscv64(target, cpu):
    compiler = ("riscv64-linux-gnu-gcc", "-static")
    return Platform("riscv64-linux-gnu", target, compiler, ("qemu-riscv64", "-cpu", cpu))


def _riscv32(target, cpu):
    memory = {"flash": 0x80000000, "flash_size": 1 << 25, "ram": 0x82000000, "ram_size": 1 << 26}
    compiler = (
        *("riscv64-unknown-elf-gcc", "-march=rv32imac", "-mabi=ilp32", EXAMPLES / "riscv_start.c"),
        *("--specs=picolibc.specs", "--oslib=semihost", "--crt0=semihost"),
        *(f"-Wl,--defsym=__{name}={value}" for name, value in memory.items()),
    )
    board = ("-machine", "virt", "-cpu", cpu, "-bios", "none", "-nographic", "-semihosting-config")
    return Platform("riscv32-none-elf", target, compiler, ("qemu-system-riscv32", *board))


def _wasm(target):
    linker, node = ("wasm-ld", "--no-entry", "--export-all"), ("node", EXAMPLES / "web/run.mjs")
    return WebAssembly("wasm32-unknown-unknown", target, linker, node)


PLATFORMS = {
    "host": Platform(None, None, ("gcc",)),
    "host-generic": Platform(None, "generic", ("gcc",)),
    "aarch64-generic": _aarch64("generic", "cortex-a53"),
    "neon": _aarch64("neon", "cortex-a53"),
    "neondot": _aarch64("neondot", "cortex-a76"),
    "i8mm": _aarch64("i8mm", "max"),
    "armv7": _armv7(None),
    "armv7-neon": _armv7("neon"),
    "riscv64": _riscv64(None, "rv64"),
    "riscv32": _riscv32(None, "rv32,f=false,d=false"),
    # The code must not depend on the length of the vectors.
    "rvv": _riscv64("rvv", "rv64,v=true,vext_spec=v1.0,vlen=128"),
    "riscv32-rvv": _riscv32("rvv", "rv32,v=true,vext_spec=v1.0,vlen=256"),
    "simd128": _wasm("simd128"),
    "wasm-generic": _wasm("generic"),
    "cortex-m0": _cortex_m("thumbv6m-none-eabi", "-mcpu=cortex-m0"),
    "cortex-m3": _cortex_m("thumbv7m-none-eabi", "-mcpu=cortex-m3", machine="mps2-an385"),
    # This board's first core has neither the DSP extension nor a floating-point unit.
    "cortex-m23": _cortex_m("thumbv8m.base-none-eabi", "-mcpu=cortex-m23", machine="mps2-an521"),
    "cortex-m33": _cortex_m("thumbv8m.main-none-eabi", "-march=armv8-m.main", machine="mps2-an521"),
    "cortex-m4": _cortex_m("thumbv7em-none-eabi", "-mcpu=cortex-m4"),
    "cortex-m4f": _cortex_m("thumbv7em-none-eabihf", "-mcpu=cortex-m4", "-mfloat-abi=hard"),
    "cortex-m4-generic": _cortex_m("thumbv7em-none-eabi", "-mcpu=cortex-m4", target="generic"),
    "cortex-m33-dsp": _cortex_m55("thumbv8m.main-none-eabi", "dsp", "-mcpu=cortex-m33"),
    "cortex-m55": _cortex_m55(
        "thumbv8.1m.main-none-eabi", None, "-mcpu=cortex-m55", "-mfloat-abi=softfp"
    ),
    "cortex-m55-generic": _cortex_m55("thumbv8.1m.main-none-eabi", "generic", "-mcpu=cortex-m55"),
    "cortex-m55-dsp": _cortex_m55("thumbv8.1m.main-none-eabihf", "dsp", *_M55F),
    "dsp": _cortex_m("thumbv7em-none-eabihf", "-mcpu=cortex-m4", "-mfloat-abi=hard", target="dsp"),
    "helium": _cortex_m55("thumbv8.1m.main-none-eabihf", "helium", *_M55F),
}
