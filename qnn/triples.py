"""Triples, which name an architecture and a system, and have many spellings."""

import functools
import re

from qnn.errors import TargetError

_ARCHITECTURES = {
    r"amd64": "x86_64",
    r"arm64": "aarch64",
    r"armv7[al]": "armv7",
    r"riscv32ima?c": "riscv32",
    r"riscv64gc": "riscv64",
    r"arm(v\de?m)": r"thumb\1",
}
_VENDOR = re.compile(r"^(unknown|pc|apple|none(?=-none|-linux))-")
#: What may follow the architecture and an optional vendor, and how LLVM must be told it.
_SYSTEMS = {
    r"linux": "unknown-linux-gnu",
    r"none|elf": "unknown-none-elf",
    r"(darwin|macos|macosx)[\d.]*": "apple-macosx11.0",
    r"ios": "apple-ios14.0",
    r"ios-sim(ulator)?": "apple-ios14.0-simulator",
    r"(ios.*)": r"apple-\1",
    r"(windows-.*)": r"pc-\1",
    r"(.*)": r"unknown-\1",
}
_VERSION = re.compile(r"(macosx|ios|android|androideabi)[1-9]\d?(\.\d{1,2}){0,2}")
_64_BIT_SYSTEMS = (
    *("linux-gnu", "linux-musl", "linux-android", "none-elf", "windows-gnu", "windows-msvc"),
    *("apple-darwin", "apple-ios", "apple-ios-simulator"),
)


def _respelt(name: str, spellings: dict[str, str]) -> str:
    for pattern, usual in spellings.items():
        if found := re.fullmatch(pattern, name):
            return found.expand(usual)
    return name


@functools.lru_cache(256)
def architecture_of(triple: str) -> str:
    return _respelt(triple.partition("-")[0], _ARCHITECTURES)


def normalize(triple: str) -> str:
    """Return a triple in the full form, which is the only one that LLVM reads correctly."""
    if not isinstance(triple, str):
        raise TargetError(f"cannot build for the triple {triple!r}; expected a string")
    system = _VENDOR.sub("", triple.partition("-")[2])
    return f"{architecture_of(triple)}-{_respelt(system, _SYSTEMS)}"


@functools.lru_cache(256)
def platform_of(triple: str) -> str:
    """The full form less the system's version, which makes no difference to the kernels."""
    return _VERSION.sub(r"\1", normalize(triple))


def of_64_bit_systems(architecture: str) -> tuple[str, ...]:
    """The triples of x86-64 and of AArch64."""
    return tuple(f"{architecture}-{system}" for system in _64_BIT_SYSTEMS)
