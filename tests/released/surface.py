"""What programs and saved files can depend on, as plain data.

At a release, `python -m tests.released.surface` adds what is new to surface.json.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import attrs

import qnn
from qnn.cli.dispatch import make_parser
from qnn.export.archive import schema
from qnn.ir.registry import registered_ops

PINNED = Path(__file__).with_name("surface.json")
OPS_PAGE = Path(qnn.__file__).parents[1] / "docs/ops.md"
MODULES = (
    "qnn",
    "qnn.api.cache",
    "qnn.cli",
    "qnn.dtypes",
    "qnn.errors",
    "qnn.export.archive",
    "qnn.export.onnx",
    "qnn.frontend.onnx",
    "qnn.frontend.tflite",
    "qnn.ir",
    "qnn.op",
    "qnn.op.nn",
    "qnn.op.prim",
    "qnn.ptq",
    "qnn.testing",
    "qnn.transform",
)


def resolve(path):
    """The object that `from module import name` gives for "module:name", or a member of it."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        if inspect.isclass(found) and name in _fields(found):
            return None
        found = getattr(found, name)
    return found


def parameters(function):
    """Each parameter's name, kind and, where it has one, default."""
    if inspect.isclass(function):
        return parameters(function.__init__)[1:]
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    return [
        " ".join([each.name, each.kind.name, *_default(each.default)])
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return []
    plain = isinstance(value, bool | int | float | str | enum.Enum | None)
    return [repr(value) if plain else "..."]


def _fields(cls):
    if attrs.has(cls):
        return list(attrs.fields_dict(cls))
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def public_paths():
    for module in MODULES:
        for name in importlib.import_module(module).__all__:
            yield f"{module}:{name}"
            found = resolve(f"{module}:{name}")
            if inspect.isclass(found) and not issubclass(found, qnn.Op | Exception):
                members = {*dir(found), *_fields(found)}
                yield from (f"{module}:{name}.{m}" for m in sorted(members) if m[0] != "_")
    for module, name in re.findall(
        r"^\| `qnn\.\w+` \| `([\w.]+)\.(\w+)`", OPS_PAGE.read_text(), re.M
    ):
        yield f"qnn.op.{module}:{name}"


def flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: [flag for action in parser._actions for flag in action.option_strings]
        for name, parser in commands.choices.items()
    }


def stored_names():
    """The ops, attrs, records and enum members that a `.qnn` file names."""
    found = {}
    for name, op in registered_ops().items():
        if name.startswith(("nn.", "qnn.", "prim.")):
            found[name] = list(schema.fields(op))
            for label, cls in schema.named_classes(op).items():
                members = cls.__members__ if issubclass(cls, enum.Enum) else schema.fields(cls)
                found[f"{name} {label}"] = list(members)
    return found


if __name__ == "__main__":
    today = {
        "calls": {path: parameters(resolve(path)) for path in public_paths()},
        "flags": flags(),
        "stored": stored_names(),
    }
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    sections = []
    for section, entries in today.items():
        merged = sorted((pinned.get(section, {}) | entries).items())
        rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in merged)
        sections.append(f' "{section}": {{\n{rows}\n }}')
    PINNED.write_text("{\n" + ",\n".join(sections) + "\n}\n")
