"""Triples, which name an architecture and a system, and have many spellings."""

import re

from qnn.errors import TargetError

_ARCHITECTURES = {
    r"amd64": "x86_64",
    r"arm64": "aarch64",
    r"arm(v\de?m)": r"thumb\1",
}
_VENDOR = re.compile(r"^(unknown|pc|apple|none(?=-none|-linux))-")
#: What may follow the architecture and an optional vendor, and how LLVM must be told it.
_SYSTEMS = {
    r"linux": "unknown-linux-gnu",
    r"none|elf": "unknown-none-elf",
    r"(darwin|macos|macosx)[\d.]*": "apple-macosx11.0",
    r"(windows-.*)": r"pc-\1",
    r"(.*)": r"unknown-\1",
}


def _respelt(name: str, spellings: dict[str, str]) -> str:
    for pattern, usual in spellings.items():
        if found := re.fullmatch(pattern, name):
            return found.expand(usual)
    return name


def architecture_of(triple: str) -> str:
    return _respelt(triple.partition("-")[0], _ARCHITECTURES)


def normalize(triple: str) -> str:
    """Return a triple in the full form, which is the only one that LLVM reads correctly."""
    if not isinstance(triple, str):
        raise TargetError(f"cannot build for the triple {triple!r}; expected a string")
    system = _VENDOR.sub("", triple.partition("-")[2])
    return f"{architecture_of(triple)}-{_respelt(system, _SYSTEMS)}"


def platform_of(triple: str) -> str:
    """The full form less the system's version, which makes no difference to the kernels."""
    return re.sub(r"(?<=macosx)[\d.]+", "", normalize(triple))


def of_64_bit_systems(architecture: str) -> tuple[str, ...]:
    """The triples of x86-64 and of AArch64."""
    systems = ("linux-gnu", "linux-musl", "linux-android", "none-elf", "apple-darwin")
    return tuple(f"{architecture}-{each}" for each in (*systems, "windows-gnu", "windows-msvc"))
