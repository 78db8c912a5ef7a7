"""Dimension names that a file gives to several axes of its inputs.

ONNX Runtime does not hold a caller to them, so each such axis has a size of its own. But axes that
are broadcast against each other layer after layer, like a transformer's tokens and mask, would
nest `max` ever deeper. Those are tied to one name, and the import starts again.
"""

from collections.abc import Iterable

from qnn.ir import Dim, Node, Shape, Size, dims

#: How many broadcasts between namesakes a graph may have.
_MAX_MEETINGS = 2


class Tied(Exception):
    """More axes share a size than did when the inputs were declared."""


class Repeats:
    def __init__(self) -> None:
        #: The file's name and the axis, for each size of the inputs.
        self._declared: dict[str, tuple[Dim, int]] = {}
        self._ties: dict[str, str] = {}
        self._meetings: list[list[set[str]]] = []
        self._all_tied = False

    @property
    def exist(self) -> bool:
        """Whether any name stands for several sizes."""
        return len({name for name, _ in self._declared.values()}) < len(self._declared)

    def separated(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """The inputs' shapes, where a name stays with the first axis that has it."""
        self._declared, self._meetings = {}, []

        def own(name: str, axis: int, size: Size) -> Size:
            if isinstance(size, int) or self._all_tied:
                return size
            label = f"{name}[{axis}]" if str(size) in self._declared else str(size)
            label = self._root(label)
            self._declared.setdefault(label, (size, axis))
            return Dim.named(label)

        return {
            name: tuple(own(name, axis, size) for axis, size in enumerate(shape))
            for name, shape in shapes.items()
        }

    def tie_all(self) -> None:
        self._all_tied = True

    def watch(self, nodes: Iterable[Node]) -> None:
        """Note where namesakes are broadcast, and raise `Tied` once that is too often."""
        for node in nodes:
            shapes = (x.shape[::-1] for x in (node.outputs[0], *node.inputs[-2:]))
            axes = zip(*shapes, strict=False) if len(node.inputs) > 1 else ()
            if groups := [group for sizes in axes for group in self._namesakes(*sizes)]:
                self._meetings.append(groups)
        if len(self._meetings) <= _MAX_MEETINGS:
            return
        order = list(self._declared)
        for group in (group for groups in self._meetings for group in groups):
            first, *rest = sorted({self._root(name) for name in group}, key=order.index)
            self._ties.update(dict.fromkeys(rest, first))
        raise Tied

    def _root(self, name: str) -> str:
        return self._root(self._ties[name]) if name in self._ties else name

    def _namesakes(self, result: Size, left: Size, right: Size) -> list[set[str]]:
        """The sets of sizes that make two broadcast axes equal, if the file says that they are."""
        if left == right or isinstance(left, int) or isinstance(right, int):
            return []
        if result != dims.maximum(left, right):
            return []
        names = sorted((dims.names(left) | dims.names(right)) & self._declared.keys())
        # Heights are first tried with heights alone, and widths with widths.
        for parts in (2, 1):
            groups: dict[object, set[str]] = {}
            for name in names:
                groups.setdefault(self._declared[name][:parts], set()).add(name)
            merged = {name: Dim.named(min(group)) for group in groups.values() for name in group}
            if dims.substitute(left, merged) == dims.substitute(right, merged):
                return list(groups.values())
        return []
