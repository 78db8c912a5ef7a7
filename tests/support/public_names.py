"""Finds the names under `qnn` that a file uses and that are not public."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

from tests.released.surface import MODULES, OPS_PAGE

#: Beside those of the last release.
_PACKAGES = {*MODULES, "qnn.rewrite"}


def private_names(path):
    tree = ast.parse(Path(path).read_text())
    aliases, used = {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for each in node.names:
                used.add(prefix + each.name)
                aliases[each.asname or each.name] = prefix + each.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            head, _, rest = ast.unparse(node).partition(".")
            used.add(f"{aliases.get(head, head)}.{rest}")
    names = (name for name in used if name.startswith("qnn.") and "(" not in name)
    return sorted(name for name in names if not _is_public(name))


def _is_public(name):
    """Whether the last step out of a module is in the `__all__` of a public one, or in ops.md."""
    if any(part.startswith("_") for part in name.split(".")):
        return False
    if any(f"{package}.".startswith(f"{name}.") for package in _PACKAGES):
        return True
    path, _, last = name.rpartition(".")
    if not inspect.ismodule(module := _find(path)):
        return _is_public(path)
    if re.search(rf"\| `{re.escape(name.removeprefix('qnn.op.'))}(\.[A-Z]|`)", _op_classes()):
        return True
    return _is_public(path) and last in getattr(module, "__all__", ())


def _op_classes():
    """The rows of the quantized ops, which give each class's path."""
    return "\n".join(re.findall(r"^\| `qnn\.\w+` (\| \S+)", OPS_PAGE.read_text(), re.MULTILINE))


def _find(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return functools.reduce(getattr, name.split(".")[1:], importlib.import_module("qnn"))
