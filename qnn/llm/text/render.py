"""Runs a chat template in Jinja's sandbox. This is a program: JSON in, JSON out, and no qnn."""

import contextlib
import json
import sys
import time
from typing import Any

_CPU_SECONDS = 3
_MEMORY_BYTES = 2**30
_MOST_CHARACTERS = 2**24


class Refusal(Exception):
    pass


def _refuse(reason: object) -> None:
    raise Refusal(reason)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _render(template: str, variables: dict[str, Any]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda f: time.strftime(f))
    text = environment.from_string(template).render(variables)
    if len(text) > _MOST_CHARACTERS:
        raise MemoryError("its result is too long")
    return text


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        answer = {"text": _render(request["template"], request["variables"])}
    except Refusal as refusal:
        answer = {"refusal": str(refusal)[:300]}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
