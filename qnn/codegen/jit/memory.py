"""Page-aligned memory for constants, arenas and state."""

import contextlib
import ctypes
import mmap
import os
from typing import BinaryIO

import numpy as np

from qnn.dtypes import Array
from qnn.errors import LimitError

_HUGE_PAGE = 2**21
#: Below this size a huge page would waste more memory than it saves address translations.
_WORTH_HUGE_PAGES = 2**19


def allocate(size: int) -> Array:
    """Return zeroed bytes that go back to the system with the array, and that a fork copies."""
    if size < _WORTH_HUGE_PAGES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(_map(max(size, 1)), np.uint8)[:size]
    rounded = size + -size % _HUGE_PAGE
    pages = _map(rounded + _HUGE_PAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -address_of(block) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE, start, rounded)
    return block[start : start + size]


def copy_of(data: Array) -> Array:
    if data.strides == (0,) and not data[:1].any():
        # Pages that are never written take no memory, and small ones keep a sparse use small.
        return np.frombuffer(_map(max(data.size, 1)), np.uint8)[: data.size]
    block = allocate(data.size)
    block[:] = data
    return block


def map_file(file: BinaryIO, size: int) -> Array:
    """The first bytes of a file, read-only, in pages that other processes share."""
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def trim() -> None:
    """Give back what compiling has freed. glibc would keep tens of megabytes of it."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _map(size: int) -> mmap.mmap:
    # Windows would charge twice for memory that is copied on writing, and it has no fork.
    access = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE
    try:
        return mmap.mmap(-1, size, access=access)
    except (OSError, OverflowError):
        raise LimitError(f"out of memory: the model needs a block of {size:,} bytes") from None
