import re
from collections import Counter

from qnn.frontend.onnx.registry import CONVERTERS
from tests.support.onnx.node_tests import check, claimed_cases, disguised, outcome
from tests.support.processes import ROOT


def test_the_docs_state_the_outcome_of_every_node_test():
    page = (ROOT / "docs/onnx.md").read_text().partition("## Conformance")[2]
    rows = re.findall(r"^\| ([\d,]+) \| (.*?) \|", page, re.MULTILINE)
    stated = {reason.replace("Passed", "passed"): int(n.replace(",", "")) for n, reason in rows}
    assert Counter(outcome(case, compiled=False) for case in claimed_cases()) == stated


def test_each_operator_passes_compiled_on_transposed_inputs_of_open_size():
    pending = set(CONVERTERS.names())
    for case in claimed_cases():
        first, *others = case.model.graph.node
        if not others and first.op_type in pending and outcome(case, compiled=False) == "passed":
            check(disguised(case), compiled=True)
            pending.remove(first.op_type)
    assert len(CONVERTERS.names()) - len(pending) > 150
