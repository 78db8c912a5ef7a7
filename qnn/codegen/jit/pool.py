"""The memory of the teams of threads in pool.ll. All the models of a process share them."""

import ctypes
import os

from qnn.codegen.jit.runtime import allocate_forever
from qnn.codegen.target import host

#: The size of a %Member, and half that of a %Team without members.
_LINE = 128

_lists: dict[int, "ctypes.Array[ctypes.c_void_p]"] = {}


def teams(size: int) -> int:
    """Return the address of a null-terminated list of teams that have `size` members each.

    There are as many as fit the cores. A team starts its threads when a call first takes it, and
    a call that finds every team taken runs alone.
    """
    if size not in _lists:
        count = max(1, host.allowed_cores() // size)
        blocks = [allocate_forever(_team_bytes(size) + _LINE) for _ in range(count)]
        aligned = (block + -block % _LINE for block in blocks)
        _lists.setdefault(size, (ctypes.c_void_p * (count + 1))(*aligned))
    return ctypes.addressof(_lists[size])


def _team_bytes(size: int) -> int:
    return (2 + size) * _LINE


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, so every team starts afresh."""
    for size, addresses in _lists.items():
        for address in filter(None, addresses):
            ctypes.memset(address, 0, _team_bytes(size))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
