"""What this machine offers: the targets that it can run, and its cores."""

import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from qnn.codegen import llvm
from qnn.codegen.target import aarch64_features
from qnn.codegen.target.machine import Machine
from qnn.errors import InputError, TargetError
from qnn.target import Target, find_target, registered_targets, target_names
from qnn.triples import architecture_of, normalize


def runnable_targets() -> list[Target]:
    """Best first."""
    return list(_runnable())


def _runnable() -> Iterator[Target]:
    """Lazily, so that the process asks for AMX only if it may use it."""
    return (target for target in map(resolve, target_names()) if _obstacle(target) is None)


def resolve(target: str | Target) -> Target:
    """Return the target of this name, for this CPU's architecture if there is one."""
    if isinstance(target, Target):
        return target
    if target == "native":
        # Together, these features mean AMD's Zen 3 or later.
        is_zen = _architecture() == "x86_64" and {"sse4a", "vaes"} <= set(llvm.host_features())
        return attrs.evolve(next(_runnable()), spare_adders=True) if is_zen else next(_runnable())
    named = (each for each in registered_targets() if each.name == target)
    here = (each for each in named if _architecture() in each.architectures)
    return next(here, None) or find_target(target)


def require_runnable(target: Target) -> None:
    if obstacle := _obstacle(target):
        names = ", ".join(each.name for each in runnable_targets())
        raise TargetError(f"cannot run the target {target.name!r}: {obstacle}; it can run {names}")


def machine_for(target: Target, *, jit: bool = True) -> Machine:
    """The machine that code for `target` is compiled for: this one, if the architecture fits."""
    triple = llvm.host_triple() if _fits(target) else normalize(target.triples[0])
    machine = Machine.of(resolve("native") if target.portable else target, triple)
    return machine.for_jit() if jit else machine


def _architecture() -> str:
    return architecture_of(llvm.host_triple())


def _fits(target: Target) -> bool:
    return not target.triples or _architecture() in target.architectures


def _obstacle(target: Target) -> str | None:
    if target.portable:
        return None
    if not _fits(target):
        return f"it is for {', '.join(target.architectures)}, and this CPU is {_architecture()}"
    features = aarch64_features.detect() if _architecture() == "aarch64" else llvm.host_features()
    if missing := [name for name in target.features if name not in features]:
        return f"this CPU lacks {', '.join(missing)}"
    if "amx-tile" in target.features and not _request_amx():
        return "this system does not let the process use AMX"
    return None


@functools.cache
def _request_amx() -> bool:
    """Linux, unlike other systems, lets a process use the tile registers only once it asks."""
    if sys.platform != "linux":
        return True
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


@functools.cache
def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def thread_count(threads: int | None) -> int:
    """Check the `threads` option, and fill in its default."""
    if threads is None:
        return usable_cores()
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or threads < 1:
        raise InputError(f"threads is {threads!r}; expected a positive integer or None")
    return int(threads)


def allowed_cores() -> int:
    """The cores that this process may be scheduled on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cores(root: Path = Path("/")) -> int:
    """The allowed cores, or fewer if a cgroup's quota could not keep them all busy."""
    quotas = (max(1, math.floor(quota)) for quota in _cgroup_quotas(root))
    return min([allowed_cores(), *quotas])


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """The quotas, in cores, of the process's cgroups and of their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / each
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
