"""`qnn.cache`: the compiled models on disk.

`QNN_CACHE_DIR` moves the cache, `QNN_CACHE_BYTES` bounds it and `QNN_CACHE=off` disables it.
"""

from qnn.codegen.jit.cache import clear, folder, size

__all__ = ["clear", "folder", "size"]
