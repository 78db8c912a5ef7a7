"""Builds HTML and SVG. Any string that is not `Markup` is escaped, so names stay text."""

import html

from qnn.cli.output import printable


class Markup(str):
    pass


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, or is dropped at the end."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{opening}>{''.join(map(_text, children))}</{name}>")


def _text(item: object) -> str:
    if isinstance(item, Markup):
        return item
    return f"{item:.1f}" if isinstance(item, float) else html.escape(printable(str(item)))
