"""The features of a 64-bit Arm CPU, which each system reports in its own way and LLVM does not."""

import ctypes
import functools
import sys
from typing import Any

#: Every such CPU that runs an operating system has these.
_BASELINE = ("neon", "fp-armv8")

_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: By LLVM's name: the auxiliary vector's entry, and the bit in it.
_LINUX = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_MACOS = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}
_WINDOWS = {"dotprod": 43}


@functools.cache
def detect() -> frozenset[str]:
    return reported_by(ctypes.CDLL("kernel32" if sys.platform == "win32" else None))


def reported_by(library: Any) -> frozenset[str]:
    """Ask whichever function the system's library has. With none, assume only the baseline."""
    found: list[str] = []
    if hasattr(library, "getauxval"):
        found = [name for name, (entry, bit) in _LINUX.items() if _auxv(library, entry) >> bit & 1]
    elif hasattr(library, "sysctlbyname"):
        found = [name for name, key in _MACOS.items() if _sysctl(library, key)]
    elif hasattr(library, "IsProcessorFeaturePresent"):
        found = [name for name, key in _WINDOWS.items() if library.IsProcessorFeaturePresent(key)]
    return frozenset([*_BASELINE, *found])


def _auxv(library: Any, entry: int) -> int:
    """The low 32 bits, which hold all that is asked about."""
    return int(library.getauxval(ctypes.c_ulong(entry)))


def _sysctl(library: Any, key: bytes) -> bool:
    value, size = ctypes.pointer(ctypes.c_int32()), ctypes.pointer(ctypes.c_size_t(4))
    failed = library.sysctlbyname(key, value, size, None, ctypes.c_size_t(0))
    return not failed and bool(value[0])
