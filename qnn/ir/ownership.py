"""A graph's arrays never change: the cache keys code by them, and models compile from them late.

Being read-only is not enough, since an array may be a view of a writable one or of a file.
"""

import weakref

import numpy as np

from qnn.dtypes import Array

#: The arrays that hold adopted memory, by id.
_owners: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


def adopt(array: Array) -> Array:
    """Return a read-only view that graphs may share. Nothing may write to the memory again."""
    owner = [each for each in _holders(array) if isinstance(each, np.ndarray)][-1]
    _owners[id(owner)] = owner
    view = array.view()
    view.flags.writeable = False
    return view


def snapshot(array: Array) -> Array:
    """Return `array` if nothing can change it, and otherwise a copy that nothing can."""
    if _is_settled(array):
        return array
    copy = unbroadcast(array).copy()
    return adopt(copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape))


def unbroadcast(array: Array) -> Array:
    """A view with one element along each axis that only repeats it."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _is_settled(array: Array) -> bool:
    holders = _holders(array)
    arrays = [each for each in holders if isinstance(each, np.ndarray)]
    if id(arrays[-1]) in _owners:
        return not array.flags.writeable
    # NumPy unpickles into bytes that it then lets an array write to.
    return isinstance(holders[-1], bytes) and not any(each.flags.writeable for each in arrays)


def _holders(view: object) -> list[object]:
    """A view, what it is a view of, and so on to the object that has the memory."""
    base = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    return [view] if base is None else [view, *_holders(base)]
