"""A short run of the random ONNX graphs."""

import pytest

from tests.fuzz.graphs.cases import FAMILIES, Case


@pytest.mark.parametrize("number", range(12))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_graph_gives_the_results_of_ort(family, number):
    Case.numbered(family, number).check()
