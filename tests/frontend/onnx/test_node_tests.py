import re
from collections import Counter

from qnn.frontend.onnx.registry import converters
from tests.support.onnx_node_tests import claimed_cases, outcome
from tests.support.processes import ROOT


def test_the_docs_state_the_outcome_of_every_node_test():
    page = (ROOT / "docs/onnx.md").read_text().partition("## Conformance")[2]
    rows = re.findall(r"^\| ([\d,]+) \| (.*?) \|", page, re.MULTILINE)
    stated = {reason.replace("Passed", "passed"): int(n.replace(",", "")) for n, reason in rows}
    assert Counter(outcome(case, compiled=False) for case in claimed_cases()) == stated


def test_one_node_test_of_each_operator_passes_compiled():
    pending = set(converters())
    for case in claimed_cases():
        first, *others = case.model.graph.node
        if not others and first.op_type in pending and outcome(case, compiled=True) == "passed":
            pending.remove(first.op_type)
    assert len(converters()) - len(pending) > 150
