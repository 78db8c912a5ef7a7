"""Loads single modules of a schema package, whose `__init__` takes longer than a small compile."""

import builtins
import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any


@functools.cache
def module_alone(name: str) -> Any:
    """The generated module `package.module`, as a private copy unless the package is imported.

    The modules that it imports from the package are loaded likewise. `sys.modules` is not touched.
    """
    package = name.partition(".")[0]
    outer = None if package in sys.modules else importlib.util.find_spec(package)
    folders = outer and outer.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec(name, folders) if folders else None
    if spec is None or spec.loader is None:
        return importlib.import_module(name)

    def import_(given: str, scope: Any, local: Any, names: Any, level: int) -> Any:
        wanted = importlib.util.resolve_name("." * level + given, package)
        if names and wanted.rpartition(".")[0] == package:
            return module_alone(wanted)
        return builtins.__import__(given, scope, local, names, level)

    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
    spec.loader.exec_module(module)
    return module
