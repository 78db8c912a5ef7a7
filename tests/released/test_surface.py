"""Everything that was released still works. Additions pass; removals and changes fail."""

import json
import re
from pathlib import Path

import pytest

import qnn
from tests.released import surface

PINNED = json.loads(surface.PINNED.read_text())


def accepts_the_same_calls(before, after):
    positional = [each for each in before if " POSITIONAL" in each]
    kept = all(any(new == old or new.startswith(old + " ") for new in after) for old in before)
    in_place = [each.split()[0] for each in after[: len(positional)]]
    names = {each.split()[0] for each in before}
    added = [each.split() for each in after if each.split()[0] not in names]
    optional = all(len(each) > 2 or each[1].startswith("VAR") for each in added)
    return kept and optional and in_place == [each.split()[0] for each in positional]


def test_released_names_take_the_same_calls():
    changed = {
        path: (before, after)
        for path, before in PINNED["calls"].items()
        if not accepts_the_same_calls(before, after := surface.parameters(surface.resolve(path)))
    }
    assert not changed


def test_released_modules_of_ops_are_attributes_too():
    for path in PINNED["calls"]:
        module, _, name = path.partition(":")
        if module.startswith("qnn.op.") and "." not in name:
            found = qnn
            for part in [*module.split(".")[1:], name]:
                found = getattr(found, part)
            assert found is surface.resolve(path)


@pytest.mark.parametrize(
    ("section", "today"), [("flags", surface.flags), ("stored", surface.stored_names)]
)
def test_released_flags_and_stored_names_remain(section, today):
    found = today()
    lost = {key: set(names) - set(found.get(key, ())) for key, names in PINNED[section].items()}
    assert not {key: names for key, names in lost.items() if names or key not in found}


def declarations(header):
    """A header's macro names, types and prototypes, without comments and values."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    macros = re.findall(r"^#define (\w+)", text, re.M)
    functions = re.findall(r"^(?:typedef|void|int32_t|static inline)[^;{]*", text, re.M)
    return {*macros, *(" ".join(each.split()) for each in functions)}


def test_the_c_header_declares_what_it_did(tmp_path):
    x = qnn.input("x", (1, 4), qnn.QType("int8", 0.5, 3))
    qnn.build(qnn.Graph([x], [qnn.op.dequantize(x).named("y")]), tmp_path, target="generic")
    released = Path(__file__).with_name("model.h").read_text()
    assert declarations(released) <= declarations((tmp_path / "model.h").read_text())
