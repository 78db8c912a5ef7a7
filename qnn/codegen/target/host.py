"""What this machine offers: the targets that it can run, and its cores."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qnn.codegen import llvm
from qnn.codegen.target import arm_features
from qnn.codegen.target.machine import Machine, architecture_of
from qnn.errors import InputError, TargetError
from qnn.target import TARGETS, Target, find_target


def runnable_targets() -> list[Target]:
    """Best first."""
    return [target for target in TARGETS.values() if _obstacle(target) is None]


def resolve(target: str | Target) -> Target:
    """Return the target of this name, whether or not this CPU can run it."""
    if isinstance(target, Target):
        return target
    return _native() if target == "native" else find_target(target)


def _native() -> Target:
    """Stop at the first that runs, so that the process asks for AMX only if it may use it."""
    return next(target for target in TARGETS.values() if _obstacle(target) is None)


def require_runnable(target: Target) -> None:
    if obstacle := _obstacle(target):
        names = ", ".join(each.name for each in runnable_targets())
        raise TargetError(f"cannot run the target {target.name!r}: {obstacle}; it can run {names}")


def machine_for(target: Target, *, jit: bool = True) -> Machine:
    """The machine that code for `target` is compiled for: this one, if the architecture fits."""
    triple = llvm.host_triple()
    if target.architecture not in ("", architecture_of(triple)):
        triple = f"{target.architecture}-unknown-linux-gnu"
    machine = Machine.of(_native() if target.portable else target, triple)
    return machine.for_jit() if jit else machine


def _obstacle(target: Target) -> str | None:
    triple = llvm.host_triple()
    if target.architecture not in ("", architecture_of(triple)):
        return f"it is for {target.architecture}, and this CPU is {architecture_of(triple)}"
    is_arm = architecture_of(triple) == "aarch64"
    features = arm_features.detect() if is_arm else llvm.host_features()
    if missing := [name for name in Machine.of(target, triple).requires if name not in features]:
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
